"""What a model does with one text, as pages: its attention, its forward pass, and its reasons."""

import base64
import html
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from nlm_jax.files import write_text
from nlm_jax.inference.explanation import pieces_of
from nlm_jax.report.pages import render


class AttentionMap(NamedTuple):
    """This holds one kind of attention in every layer and head. An RNN's has no queries or keys."""

    query_tokens: list[str]
    key_tokens: list[str]
    weights: Float[np.ndarray, "layers heads query key"]
    queries: Float[np.ndarray, "layers heads query head_width"] | None = None
    keys: Float[np.ndarray, "layers key_heads key head_width"] | None = None
    visible: Bool[np.ndarray, "layers one query key"] | None = None  # if there is a mask
    special_tokens: tuple[str, ...] = ()


class Page(ABC):
    """A page is one file that needs nothing else, and a notebook shows it too."""

    @abstractmethod
    def _page(self) -> str: ...

    @abstractmethod
    def _height(self) -> int:
        """Return the height of its frame in a notebook, in pixels."""

    def save(self, path: str | Path) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_text(Path(path), self._page())

    def _repr_html_(self) -> str:
        """Show the page in a frame, which keeps its style and keys apart from the notebook's."""
        size = f"width: 100%; height: {self._height()}px; border: 0"
        page = html.escape(self._page())
        return f'<iframe title="Inside the model" style="{size}" srcdoc="{page}"></iframe>'


@dataclass(frozen=True)
class AttentionView(Page):
    """`maps` has those of "encoder", "decoder", "cross" and "rnn" that the model has."""

    model: str
    maps: dict[str, AttentionMap] = field(repr=False)

    def _page(self) -> str:
        maps = [{"kind": kind} | attention._asdict() for kind, attention in self.maps.items()]
        first = _most_telling(next(iter(self.maps.values())))
        return render("attention", model=self.model, data=_packed({"maps": maps, "first": first}))

    def _height(self) -> int:
        rows = max(max(attention.weights.shape[2:]) for attention in self.maps.values())
        return min(max(280 + 22 * rows, 520), 900)


@dataclass(frozen=True)
class Explorer(Page):
    """This page shows `stacks`, each with its tokens and its activations by their sites' names."""

    model: str
    stacks: list[dict[str, Any]] = field(repr=False)
    output: dict[str, Any] | None = field(repr=False)  # the logits, of a model that has any

    def _page(self) -> str:
        data = _packed({"stacks": self.stacks, "output": self.output})
        return render("explorer", model=self.model, data=data)

    def _height(self) -> int:
        return 760


class Explanation(dict[str, Any]):
    """This is a prediction's explanation, which a notebook shows in colour."""

    texts: Sequence[str] = ()

    def _repr_html_(self) -> str:
        answer = f"{self['value']:.4g}" if self["label"] is None else self["label"]
        return render("words", answer=answer, texts=pieces_of(self.texts, self))


def _most_telling(attention: AttentionMap) -> dict[str, int]:
    """Find the head that looks most beyond a token, its neighbours, marks and the first token."""
    queries, keys = np.indices(attention.weights.shape[2:])
    tokens = attention.key_tokens
    is_word = np.array(
        [t not in attention.special_tokens and any(map(str.isalnum, t)) for t in tokens]
    )
    is_other = np.array(attention.query_tokens)[:, None] != np.array(tokens)
    far = attention.weights * ((abs(queries - keys) > 1) & (keys > 0) & is_word & is_other)
    layer, head = np.unravel_index(far.max(-1).sum(-1).argmax(), far.shape[:2])
    return {"layer": int(layer), "head": int(head)}


def _packed(part: Any) -> Any:
    """Encode arrays in float16, which holds the three digits shown in a third of JSON's size."""
    if isinstance(part, dict):
        return {name: _packed(item) for name, item in part.items()}
    if isinstance(part, list):
        return list(map(_packed, part))
    if not isinstance(part, np.ndarray):
        return part
    scale = max(1.0, float(np.abs(part).max(initial=0)) / 2**15)  # T5's stream outgrows float16.
    halves = base64.b64encode((part / scale).astype("<f2").tobytes()).decode()
    return {"shape": (1, 1, 1, *part.shape)[-4:], "scale": scale, "float16": halves}
