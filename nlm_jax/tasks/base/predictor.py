"""What a loaded model does with texts and files."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from jax.sharding import Mesh

from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import RunConfig, Source
from nlm_jax.data.inputs import Texts
from nlm_jax.errors import NlmError
from nlm_jax.hub.folder import ModelFolder

Examples = Sequence[Texts]
Prediction = dict[str, Any]


class Predictor:
    """As it stands, this is an encoder with no head, which only gives vectors."""

    def __init__(self, folder: ModelFolder, precision: str, mesh: Mesh) -> None:
        self._folder, self._mesh = folder, mesh
        self.module: Any = self._load(folder.network_config(precision=precision))

    def _load(self, config: NetworkConfig) -> Any:
        return self._folder.encoder(config, self._mesh)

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
