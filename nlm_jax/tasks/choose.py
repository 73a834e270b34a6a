"""One of several choices: each is scored as a pair with the prompt, and a softmax compares them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from nlm_jax import ops
from nlm_jax.config.run import RunConfig, TrainConfig
from nlm_jax.data.examples import Example
from nlm_jax.data.packing import EMPTY, Placement, fill
from nlm_jax.errors import listing
from nlm_jax.hub.blueprint import Blueprint
from nlm_jax.models import SequenceClassifier
from nlm_jax.tasks.calibration import Calibration, Decisions, temperature_scaling, top_choices
from nlm_jax.tasks.encoder_task import EncoderTask, Split
from nlm_jax.tasks.inference import outputs_for
from nlm_jax.tasks.intervals import Scorer

Logits = Float[np.ndarray, "examples choices"]
ABSENT = -1e9  # the logit of a choice that an example does not have


@dataclass(frozen=True)
class Choose(EncoderTask):
    labels: tuple[str, ...] = ()

    name: ClassVar = "choose"
    guess: ClassVar = "ignores the text, and picks the place that is most often right in training"
    kept_together: ClassVar = slice(1)

    @classmethod
    def from_examples(cls, source: str, train: Sequence[Example], config: TrainConfig) -> Self:
        return cls()

    @property
    def metric_names(self) -> tuple[str, ...]:
        return "accuracy", "loss"

    @property
    def outputs(self) -> int:
        return 1

    def split(
        self, examples: Sequence[Example], model: Blueprint, max_length: int, config: RunConfig
    ) -> "Choices":
        return Choices(examples, model, max_length)


class Choices(Split):
    """All the pairs of an example share a row, so no device or micro-batch gets just some."""

    def __init__(self, examples: Sequence[Example], model: Blueprint, max_length: int) -> None:
        self.examples = examples
        pairs = [(e.texts[0], choice) for e in examples for choice in e.texts[1:]]
        self._encoded = encoded = model.encode(pairs, max_length)
        counts = np.array([len(example.texts) - 1 for example in examples], int)
        self._present = np.arange(counts.max(initial=1)) < counts[:, None]
        self._pairs = np.full(self._present.shape, EMPTY)
        self._pairs[self._present] = np.arange(len(pairs))
        self.sizes = (encoded.lengths[self._pairs] * self._present).sum(1)
        self.truncated = (encoded.truncated[self._pairs] & self._present).any(1)

    @cached_property
    def targets(self) -> Int[np.ndarray, " examples"]:
        return np.array([example.label for example in self.examples], np.int32)

    def describe(self) -> str:
        shares = np.bincount(self.targets) / len(self.targets)
        return "the right choice is " + listing(f"{n} in {s:.0%}" for n, s in enumerate(shares))

    def fill(self, placement: Placement, length: int) -> dict[str, Any]:
        pairs = np.where(placement[..., None] == EMPTY, EMPTY, self._pairs[placement])
        return {
            "inputs": fill(self._encoded, pairs.reshape(len(pairs), -1), length),
            "present": pairs != EMPTY,
            "targets": self.targets[placement],
            "weights": (placement != EMPTY).astype(np.float32),
        }

    def losses(
        self, outputs: Float[Array, "rows pairs 1"], batch: dict
    ) -> Float[Array, "rows slots"]:
        logits = jnp.where(batch["present"], outputs.reshape(batch["present"].shape), ABSENT)
        return ops.cross_entropy(logits, batch["targets"])

    def outputs(self, model: SequenceClassifier, mesh: Mesh) -> Logits:
        scores = outputs_for(model, self._encoded, mesh)[:, 0].astype(np.float64)
        return np.where(self._present, scores[self._pairs], ABSENT)

    def metrics(self, outputs: Logits) -> dict[str, float]:
        right = scipy.special.log_softmax(outputs, axis=1)[np.arange(len(outputs)), self.targets]
        accuracy = np.mean(outputs.argmax(1) == self.targets)
        return {"accuracy": float(accuracy), "loss": float(-right.mean())}

    def scorer(self, outputs: Logits) -> Scorer:
        right = outputs.argmax(1) == self.targets
        return lambda rows: {"accuracy": float(right[rows].mean())}

    def joined(self, parts: Sequence[Logits]) -> Logits:
        most = self._present.shape[1]
        return np.concatenate(
            [np.pad(p, ((0, 0), (0, most - p.shape[1])), constant_values=ABSENT) for p in parts]
        )

    def calibration(self, outputs: Logits) -> Calibration:
        return temperature_scaling(outputs, self.targets)

    def decisions(self, outputs: Logits) -> Decisions:
        return top_choices(outputs, self.targets)

    def predictions(self, outputs: Logits) -> list[dict[str, Any]]:
        def prediction(choices: Sequence[str], logits: np.ndarray) -> dict[str, Any]:
            scores = scipy.special.softmax(logits[: len(choices)]).tolist()
            return {
                "label": str(logits.argmax()),
                "choice": choices[int(logits.argmax())],
                "scores": {str(number): score for number, score in enumerate(scores)},
            }

        return [prediction(e.texts[1:], row) for e, row in zip(self.examples, outputs, strict=True)]

    def baseline(self, train: Self) -> dict[str, float]:
        most = self._present.shape[1]
        counts = np.bincount(train.targets, minlength=most)[:most] + 1
        return self.metrics(np.where(self._present, np.log(counts), ABSENT))
