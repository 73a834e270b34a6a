"""`load`, and the model that it returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, overload

import numpy as np
from flax import nnx

from nlm_jax import console, hardware
from nlm_jax.api.predictors import PREDICTORS, FineTuned
from nlm_jax.api.predictors.embedder import embed
from nlm_jax.api.tracing import Trace, trace
from nlm_jax.arguments import checked_texts, refuse_table
from nlm_jax.config.run import Code, RunConfig
from nlm_jax.config.settings import Settings, apply, flatten, given
from nlm_jax.errors import NlmError
from nlm_jax.figures.viewer import AttentionView
from nlm_jax.files import read_json
from nlm_jax.hub.folder import ModelFolder
from nlm_jax.layers import Attention
from nlm_jax.sharding import make_mesh
from nlm_jax.tasks.own import Plugged, TextTask
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.encoded import Encoded

Prediction = dict[str, Any]
Pair = str | Iterable[str] | Iterable[Sequence[str]] | None
Data = str | Path | Sequence[str | Path]  # a file or a glob, or two that are parallel


def load(
    model: str | Path,
    *,
    precision: str = "float32",
    settings: Mapping[str, Any] | None = None,
    task: TextTask | None = None,
    attention: type[Attention] | None = None,
    feed_forward: type[nnx.Module] | None = None,
    norm: type[nnx.Module] | None = None,
) -> "Model":
    """Open a Hugging Face name, a model folder or a run folder.

    `precision` is "float32", "bfloat16" or "auto". `settings` takes the `mesh`, `decode`,
    `embed` and `eval` keys, and the `data` keys that say how to read a file. A model that
    was trained with your own `task`, `attention`, `feed_forward` or `norm` needs the same again.
    """
    code = checked(Code(task, attention, feed_forward, norm))
    config = _applied(RunConfig(task="", code=code), settings)
    if precision not in ("float32", "bfloat16", "auto"):
        raise NlmError(f"The precision is {precision!r}, but must be float32, bfloat16 or auto.")
    precision = hardware.fastest_precision() if precision == "auto" else precision
    folder = ModelFolder(str(model), code.replacements)
    stored = {"task": folder.own_task} | folder.config.replaced
    for part, name in given(config.code.names()).items():
        if name != stored.get(part):
            remedy = f"Pass {stored[part]}" if stored.get(part) else "Leave that out"
            raise NlmError(f"{model} was not trained with the {part} {name}.\n{remedy}.")
    return Model(folder, config, precision)


def checked(code: Code) -> Code:
    if not (code.task is None or isinstance(code.task, TextTask)):
        raise NlmError(f"The task is {code.task!r}.\nGive an instance of a subclass of TextTask.")
    for part, kind in code.replacements.items():
        base, name = (
            (Attention, "layers.Attention") if part == "attention" else (nnx.Module, "nnx.Module")
        )
        if not (isinstance(kind, type) and issubclass(kind, base)):
            raise NlmError(f"The {part} is {kind!r}.\nGive a subclass of {name}.")
    return code


class Model:
    """A model with its tokenizer, as `load` and `train` return it. Call it on texts.

    A method's `settings` go over those of `load` for that call alone, but for the mesh.
    """

    def __init__(self, folder: ModelFolder, config: RunConfig, precision: str) -> None:
        self._folder, self._config = folder, config
        family = folder.config.family
        self._mesh = make_mesh(**vars(config.mesh))
        own = config.code.task
        kind = partial(FineTuned, task=Plugged(own)) if own else PREDICTORS[folder.config.task]
        self._predictor = kind(folder, precision, self._mesh)
        self.task: str | None = folder.own_task if own else folder.config.task
        self.module: Any = self._predictor.module
        self.encoder: Any = None
        if family == "encoder":
            self.encoder = getattr(self.module, "encoder", self.module)
        self.tokenizer: Tokenizer = folder.tokenizer
        has_labels = self.task != "regress" and not folder.own_task
        self.labels: tuple[str, ...] = folder.config.labels if has_labels else ()
        results = folder.path.parent / "results.json"
        in_run = folder.details and folder.path.name == "model" and results.exists()
        self.results: dict[str, Any] | None = read_json(results) if in_run else None

    def __repr__(self) -> str:
        return f"Model({self._folder.name!r}, task={self.task!r})"

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, text: str, pair: Pair = None, *, settings: Settings | None = None
    ) -> Prediction: ...
    @overload
    def __call__(
        self,
        text: Iterable[str],
        pair: Pair = None,
        *,
        settings: Settings | None = None,
    ) -> list[Prediction]: ...
    def __call__(
        self,
        text: str | Iterable[str],
        pair: Pair = None,
        *,
        settings: Settings | None = None,
    ) -> Prediction | list[Prediction]:
        """A prediction for a text, or a list of them for several. `pair` gives the second texts.

        For choose, `pair` is a list of choices for all the texts, or a list of them for each.
        """
        if isinstance(text, str):
            return self([text], pair, settings=settings)[0]
        examples = with_choices(text, pair) if self.task == "choose" else paired(text, pair)
        return self._predictor.predict(examples, _applied(self._config, settings))

    def stream(self, text: str, *, settings: Settings | None = None) -> Iterator[str]:
        """The new text of a language model or a translator, piece by piece as it is generated."""
        return self._predictor.stream(checked_texts([text])[0], _applied(self._config, settings))

    def embed(self, text: str | Iterable[str], *, settings: Settings | None = None) -> Any:
        """A NumPy vector for a text, or a matrix with a row for each of several.

        With `embed.pooling` set to "none", a text gives a row for each token, and several a list.
        """
        if isinstance(text, str):
            return self.embed([text], settings=settings)[0]
        config = _applied(self._config, settings)
        vectors, _ = self._embed(checked_texts(text), config)
        if config.embed.pooling == "none":
            return vectors
        return np.array(vectors, np.float32).reshape(-1, self._folder.config.network.width)

    def _embed(self, texts: Sequence[str], config: RunConfig) -> tuple[list[np.ndarray], Encoded]:
        return embed(self._folder, self.encoder or self.module, self._mesh, texts, config)

    def attention(self, text: str, pair: str | None = None) -> AttentionView:
        """Where each token looks, as arrays and as a page that a notebook displays.

        For a translator, `pair` is the translation to read, which is otherwise the model's own.
        """
        return AttentionView(self._folder.name, self._trace(text, pair).maps)

    def _trace(self, text: str, pair: str | None = None) -> Trace:
        (texts,) = paired([text], pair)
        return trace(self._folder, self._predictor, self.encoder, texts, self._config)

    def evaluate(
        self,
        data: Data,
        *,
        text: str | int | Sequence[str | int] | None = None,
        label: str | int | None = None,
        settings: Settings | None = None,
    ) -> dict[str, Any]:
        """The metrics on a file, as `nlm eval` prints them."""
        arguments = given({"data.eval": data, "data.text": text, "data.label": label})
        config = _applied(apply(self._config, arguments), settings)
        return self._predictor.evaluate(config.data.eval or "", config)


def _applied(config: RunConfig, settings: Settings | None) -> RunConfig:
    config = apply(config, settings or {})
    for key in flatten(settings or {}):
        if not key.startswith(("data.", "mesh.", "decode.", "embed.", "eval.")):
            console.warn(f"{key} is a setting of training, and has no effect here.")
    return config


def paired(texts: Iterable[str], pair: Any) -> list[tuple[str, ...]]:
    """Each text as an example: alone, with the one `pair`, or with its own."""
    first = checked_texts(texts)
    if pair is None:
        return [(text,) for text in first]
    second = checked_texts([pair] * len(first) if isinstance(pair, str) else pair)
    if len(first) != len(second):
        raise NlmError(
            f"There are {len(first)} texts and {len(second)} pairs.\n"
            "Give one pair for all the texts, or one for each."
        )
    return list(zip(first, second, strict=True))


def with_choices(texts: Iterable[str], choices: Any) -> list[tuple[str, ...]]:
    """Each prompt, followed by the choices of them all, or by its own."""
    prompts = checked_texts(texts)
    refuse_table(choices)
    lists = [choices] if isinstance(choices, str) else list(() if choices is None else choices)
    if all(isinstance(choice, str) for choice in lists):
        lists = [lists] * len(prompts)
    if len(lists) != len(prompts) or any(isinstance(some, str) for some in lists):
        raise NlmError("Give one list of choices for all the texts, or a list for each.")
    return [(prompt, *checked_texts(some)) for prompt, some in zip(prompts, lists, strict=True)]
