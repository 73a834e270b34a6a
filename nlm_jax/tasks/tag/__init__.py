"""A tag for each word, read off its first token, and the entities that the tags mark."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Int

from nlm_jax import console
from nlm_jax.config.run import DataConfig, RunConfig, Source, TrainConfig
from nlm_jax.data.layouts.columns import Columns
from nlm_jax.data.layouts.entities import OUTSIDE, Entity, with_prefixes
from nlm_jax.data.layouts.examples import Dataset, Example
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.data.layouts.tagged import read_tagged
from nlm_jax.errors import NlmError, excerpts, listing
from nlm_jax.hub import ModelSpec
from nlm_jax.tasks.base.predictor import Prediction
from nlm_jax.tasks.fine_tuning.task import (
    FINE_TUNING_SETTINGS,
    EncoderTask,
    check_count,
    read_as_trained,
)
from nlm_jax.tasks.tag.affixes import suited_to_spans
from nlm_jax.tasks.tag.inputs import SentenceRows
from nlm_jax.tasks.tag.texts import NO_TARGET, TaggedTexts
from nlm_jax.tokenizers import Tokenizer

# By whether a word is an entity's first and its last: its letter, or failing that the next.
LETTERS = {(True, True): "SBI", (True, False): "BI", (False, False): "I", (False, True): "EI"}


@dataclass(frozen=True)
class Tag(EncoderTask):
    """A new head learns IOB2, whatever the file's scheme. A trained one keeps its own."""

    labels: tuple[str, ...] = ()

    exported_output: ClassVar = "logits"
    name: ClassVar = "tag"
    guess: ClassVar = "gives each word its commonest tag in training, and a new word none"
    baseline_reads_texts: ClassVar = True
    reads_in_windows: ClassVar = True
    probe_tokens: ClassVar = 50_000  # since it keeps a vector for each
    settings: ClassVar = (*FINE_TUNING_SETTINGS, "data.exact_labels", "data.offsets")
    has_classes: ClassVar = True
    input_layout: ClassVar = SentenceRows()

    def read(self, source: Source, config: DataConfig, usual: Columns | None = None) -> Dataset:
        return read_as_trained(read_tagged, source, config, usual)

    def classes_in(self, example: Example) -> Sequence[str]:
        return [entity.label for entity in example.label.entities]

    def summary_row(self, example: Example) -> dict[str, Any]:
        (text,), entities = example.texts, example.label.entities
        return {
            "text": text,
            "label": [{"text": text[e.start : e.end]} | e._asdict() for e in entities],
        }

    def format_label(self, row: dict[str, Any]) -> str:
        return _format_entities(row["label"])

    @classmethod
    def from_examples(cls, source: str, train: Sequence[Example], config: TrainConfig) -> Self:
        if not (types := sorted(_types_in(train))):
            raise NlmError(
                f"{source}: every tag is O, so there is nothing to learn.\n"
                "Choose the tags' column with --label."
            )
        return cls((OUTSIDE, *(f"{letter}-{name}" for name in types for letter in "BI")))

    @property
    def metric_names(self) -> tuple[str, ...]:
        return "f1", "precision", "recall", "accuracy", "loss"

    @cached_property
    def tags(self) -> list[str]:
        """The labels, each with its prefix. One such as X or PAD among those with prefixes is O."""
        spelled = with_prefixes(Counter(self.labels))
        return [spelled.get(label, OUTSIDE) for label in self.labels]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {tag: place for place, tag in enumerate(self.tags)} | (
            {OUTSIDE: self.labels.index(OUTSIDE)} if OUTSIDE in self.labels else {}
        )

    @property
    def types(self) -> set[str]:
        return {tag[2:] for tag in self.tags if tag != OUTSIDE}

    def continuing(self, labels: Sequence[str]) -> Self | None:
        trained = type(self)(tuple(labels))
        return trained if self.types <= trained.types and OUTSIDE in labels else None

    def check(self, examples: Sequence[Example]) -> None:
        if unknown := sorted(_types_in(examples) - self.types):
            console.warn(
                f"Training never saw the type(s) {listing(unknown)}, so such entities are missed. "
                f"The model knows {listing(sorted(self.types))}."
            )

    def suited(self, tokenizer: Tokenizer, examples: Sequence[Example]) -> Tokenizer:
        return suited_to_spans(tokenizer, examples)

    def split(
        self, examples: Sequence[Example], model: ModelSpec, max_length: int, config: RunConfig
    ) -> TaggedTexts:
        return TaggedTexts(self, examples, model.windows([e.texts for e in examples], max_length))

    def check_texts(self, folder: ModelSpec, count: int) -> None:
        check_count(folder.name, 1, count)

    def format_prediction(self, texts: Texts, prediction: Prediction) -> str:
        return f"{_format_entities(prediction['entities'])}  {excerpts(texts)}"

    def targets(self, starts: Int[np.ndarray, " words"], entities: Iterable[Entity]) -> np.ndarray:
        """The tag's index for each word, by the character at which it starts."""
        places = self._places
        targets = np.full(len(starts), places.get(OUTSIDE, NO_TARGET))
        for entity in entities:
            first, end = np.searchsorted(starts, entity[:2])
            for word in range(first, end):
                wanted = (f"{c}-{entity.label}" for c in LETTERS[word == first, word == end - 1])
                targets[word] = next((places[tag] for tag in wanted if tag in places), NO_TARGET)
        return targets


def _types_in(examples: Iterable[Example]) -> set[str]:
    return {entity.label for example in examples for entity in example.label.entities}


def _format_entities(entities: Iterable[dict[str, Any]]) -> str:
    return ", ".join(f"{entity['label']} {entity['text']!r}" for entity in entities) or "(none)"


TASK = Tag()
