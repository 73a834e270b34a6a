"""What a loaded model does with texts and files."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import psutil
from jax.sharding import Mesh

from nlm_jax import hub
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import RunConfig, Source
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.errors import NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.parameters import in_float32
from nlm_jax.runtime.hardware import present_devices

Examples = Sequence[Texts]
Prediction = dict[str, Any]


class Predictor:
    """As it stands, this is an encoder with no head, which only gives vectors."""

    def __init__(self, folder: ModelSpec, precision: str, mesh: Mesh) -> None:
        self._folder, self._mesh = folder, mesh
        is_rounded = self._rounds_weights(precision)
        self._is_narrowed = not is_rounded and _stays_in_bfloat16(folder, precision)
        held = "bfloat16" if is_rounded or self._is_narrowed else "float32"
        self.module: Any = self._load(folder.network_config(precision=precision, matrix_dtype=held))

    def _rounds_weights(self, precision: str) -> bool:
        """Whether its matrices are held in bfloat16, however they are stored."""
        return False

    def widen(self) -> bool:
        """Widen any matrices that are in bfloat16 only to save memory, and say if there were."""
        was_narrowed, self._is_narrowed = self._is_narrowed, False
        if was_narrowed:
            self.module = in_float32(self.module)
        return was_narrowed

    def _load(self, config: NetworkConfig) -> Any:
        return hub.build_encoder(self._folder, config, self._mesh)

    def predict(self, examples: Examples, config: RunConfig) -> list[dict[str, Any]]:
        self._refuse()

    def evaluate(self, source: Source, config: RunConfig) -> dict[str, Any]:
        self._refuse()

    def warm_up(self, config: RunConfig) -> None:
        """Compile every shape that `predict` can need."""

    def problem(self, texts: Texts) -> str | None:
        """Why it cannot predict for these texts. A file is checked whole before any result."""
        return None

    def stream(self, text: str, config: RunConfig) -> Iterator[str]:
        raise NlmError(f"{self._folder.name} does not write text.\nCall the model instead.")

    def explain(self, texts: Texts, label: str | None, config: RunConfig) -> Prediction:
        raise NlmError(
            f"{self._folder.name} cannot be explained.\nA classifier or a regressor can."
        )

    def score(self, pairs: Sequence[tuple[Any, str]], config: RunConfig) -> Any:
        raise NlmError(
            f"{self._folder.name} does not write text, and so gives it no probability.\n"
            "Use a language model or a translator."
        )

    def _refuse(self) -> NoReturn:
        if custom := self._folder.own_task:
            raise NlmError(
                f"{self._folder.name} was trained for the task {custom}, whose code is not stored."
                f"\nIn Python, pass it as load(..., task={custom}())."
            )
        if not self._folder.config.architecture.heads:
            raise NlmError(f"{self._folder.name} has no head to predict with.\nUse nlm embed.")
        if not self._folder.lacks("mlm", ["word_head"]):  # It has one that we cannot run.
            self._folder.check_masking(1)
        raise NlmError(
            f"{self._folder.name} has no head to predict with.\n"
            f"Train one: nlm train classify --model {self._folder.name} --data FILE"
        )

    def _refuse_pairs(self, examples: Examples) -> None:
        if examples and len(examples[0]) > 1:
            raise NlmError(f"{self._folder.name} reads one text at a time.\nLeave out --pair.")

    def _max_length(self, config: RunConfig, usual: int | None = None) -> int:
        folder = self._folder
        limits = folder.config.network.max_positions, folder.tokenizer.max_length, usual
        stored = folder.details.get("max_length", min(filter(None, limits)))
        return int(config.data.max_length or stored)


def _stays_in_bfloat16(folder: ModelSpec, precision: str) -> bool:
    """Whether matrices that are stored in bfloat16 are held so, which changes no result."""
    if not (folder.weights and folder.is_in_bfloat16):
        return False
    # A CPU decodes about three times as fast from float32, so there it is used where there is room.
    has_room = 2 * folder.weights.stored_bytes <= psutil.virtual_memory().total / 3
    return precision == "bfloat16" or present_devices().platform != "cpu" or not has_room
