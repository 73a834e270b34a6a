"""A model's attention on one text, as arrays and as a page that needs nothing else."""

import base64
import html
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from nlm_jax.files import write_text
from nlm_jax.report.pages import render


class AttentionMap(NamedTuple):
    """One kind of attention, in every layer and head. An RNN's has no queries or keys."""

    query_tokens: list[str]
    key_tokens: list[str]
    weights: Float[np.ndarray, "layers heads query key"]
    queries: Float[np.ndarray, "layers heads query head_width"] | None = None
    keys: Float[np.ndarray, "layers key_heads key head_width"] | None = None


@dataclass(frozen=True)
class AttentionView:
    """`maps` has those of "encoder", "decoder", "cross" and "rnn" that the model has."""

    model: str
    maps: dict[str, AttentionMap] = field(repr=False)

    def save(self, path: str | Path) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_text(Path(path), self._page())

    def _page(self) -> str:
        maps = [
            {"kind": kind} | {name: _packed(part) for name, part in attention._asdict().items()}
            for kind, attention in self.maps.items()
        ]
        return render("attention", model=self.model, maps=maps)

    def _repr_html_(self) -> str:
        """A frame keeps the page's style and keys apart from the notebook's."""
        rows = max(max(attention.weights.shape[2:]) for attention in self.maps.values())
        size = f"width: 100%; height: {min(max(260 + 22 * rows, 480), 900)}px; border: 0"
        page = html.escape(self._page())
        return f'<iframe title="Attention" style="{size}" srcdoc="{page}"></iframe>'


def _packed(part: Any) -> Any:
    """Three digits are all that is shown, and float16 makes a page a third of JSON's size."""
    if not isinstance(part, np.ndarray):
        return part
    largest = np.finfo(np.float16).max
    halves = part.clip(-largest, largest).astype("<f2").tobytes()
    return {"shape": part.shape, "float16": base64.b64encode(halves).decode()}
