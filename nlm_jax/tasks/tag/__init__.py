"""A tag for each word, read off its first token, and the entities that the tags mark."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import scipy.special
from jaxtyping import Int

from nlm_jax import console
from nlm_jax.config.run import DataConfig, RunConfig, Source, TrainConfig
from nlm_jax.data.layouts.conll import OUTSIDE, with_prefixes
from nlm_jax.data.layouts.examples import Dataset, Example
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.data.layouts.tagged import read_tagged
from nlm_jax.data.reading import Columns
from nlm_jax.errors import NlmError, excerpts, listing
from nlm_jax.evaluation.calibration import Calibration, temperature_scaling
from nlm_jax.evaluation.intervals import Scorer
from nlm_jax.hub import ModelSpec
from nlm_jax.tasks import heads
from nlm_jax.tasks.heads import HeadTask
from nlm_jax.tasks.tag.inputs import SentenceLayout
from nlm_jax.tasks.tag.rows import (
    NO_TARGET,
    Found,
    Logits,
    TagRows,
    commonest_tags,
    entities_of,
    in_raw_text,
    mistakes_in,
    scorer_of,
    word_spans,
    word_tags,
)
from nlm_jax.tasks.task import LoadedModel, Metrics, Prediction
from nlm_jax.tokenizers import Tokenizer, adapting
from nlm_jax.tokenizers.encoded import Located
from nlm_jax.tokenizers.scripts import UNSPACED

USUAL_SLIPS = 0.01  # of the spans. If more cut a word, that is the language's way.


@dataclass(frozen=True)
class Tag(HeadTask):
    """A new head learns IOB2, whatever the file's scheme. A trained one keeps its own."""

    labels: tuple[str, ...] = ()

    name: ClassVar = "tag"
    settings: ClassVar = (*heads.SETTINGS, "data.exact_labels", "data.offsets")
    has_classes: ClassVar = True
    input_layout: ClassVar = SentenceLayout()
    metric_names: ClassVar = ("f1", "precision", "recall", "accuracy", "loss")
    guess: ClassVar = "gives each word its commonest tag in training, and a new word none"
    guess_reads_texts: ClassVar = True
    probe_tokens: ClassVar = 50_000  # The probe keeps a vector for each.

    def read(self, source: Source, options: DataConfig, usual: Columns | None = None) -> Dataset:
        return heads.read_as_trained(read_tagged, source, options, usual)

    def classes_in(self, example: Example) -> Sequence[str]:
        return [entity.label for entity in example.label.entities]

    def summary_row(self, example: Example) -> dict[str, Any]:
        (text,) = example.texts
        label = [{"text": text[e.start : e.end]} | e._asdict() for e in example.label.entities]
        return {"text": text, "label": label}

    def format_label(self, row: dict[str, Any]) -> str:
        return _format_entities(row["label"])

    def from_examples(self, source: str, train: Sequence[Example], config: TrainConfig) -> Self:
        if not (types := sorted(_types_in(train))):
            raise NlmError(
                f"{source}: every tag is O, so there is nothing to learn.\n"
                "Choose the tags' column with --label."
            )
        return type(self)((OUTSIDE, *(f"{letter}-{name}" for name in types for letter in "BI")))

    def for_model(self, spec: ModelSpec) -> Self:
        return type(self)(spec.config.labels)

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

    def encode(
        self, examples: Sequence[Example], spec: ModelSpec, max_length: int, config: RunConfig
    ) -> TagRows:
        windowed = spec.windows([example.texts for example in examples], max_length)
        return TagRows(examples, windowed, self._places)

    def encode_adapting(
        self, examples: Sequence[Example], spec: ModelSpec, max_length: int, config: RunConfig
    ) -> tuple[TagRows, ModelSpec]:
        """Make the tokenizer cut words where the spans do, since a word has one tag."""
        spec = replace(spec, tokenizer=_suited_to_script(spec.tokenizer, examples))
        rows = self.encode(examples, spec, max_length, config)
        if tokenizer := _cutting_at_spans(spec.tokenizer, examples, rows.windowed.located):
            spec = replace(spec, tokenizer=tokenizer)
            rows = self.encode(examples, spec, max_length, config)
        return rows, spec

    def describe(self, rows: TagRows) -> str:
        counts = Counter(name for example in rows.examples for name in self.classes_in(example))
        return listing((f"{name!r} {n:,}" for name, n in sorted(counts.items())), 30)

    def metrics(self, outputs: Logits, rows: TagRows) -> Metrics:
        known = rows.targets != NO_TARGET
        logs = scipy.special.log_softmax(outputs[known].astype(np.float64), axis=-1)
        loss = -np.take_along_axis(logs, rows.targets[known, None], -1).sum() / max(len(logs), 1)
        return self.scorer(outputs, rows)(np.arange(len(rows.examples))) | {"loss": float(loss)}

    def scorer(self, outputs: Logits, rows: TagRows) -> Scorer:
        return scorer_of(self._found(outputs, rows), rows.examples)

    def baseline(self, rows: TagRows, train: TagRows) -> Metrics:
        found = entities_of(commonest_tags(rows.examples, train.examples), rows.examples)
        return scorer_of(found, rows.examples)(np.arange(len(found)))

    def calibration(self, outputs: Logits, targets: Int[np.ndarray, " tokens"]) -> Calibration:
        known = targets != NO_TARGET
        return temperature_scaling(outputs[known], targets[known])

    def mistakes(self, outputs: Logits, rows: TagRows) -> dict[str, Any]:
        return mistakes_in(self._found(outputs, rows), rows.examples)

    def _found(self, outputs: Logits, rows: TagRows) -> Found:
        return entities_of(word_tags(outputs, rows, self.tags), rows.examples)

    def check_texts(self, model: LoadedModel, fewest: int) -> None:
        heads.check_count(model.spec, 1, fewest)

    def predictions(self, outputs: Logits, rows: TagRows) -> list[Prediction]:
        numbers = range(len(rows.examples))
        return [{"entities": in_raw_text(outputs, rows, n, self.tags)} for n in numbers]

    def format_prediction(self, texts: Texts, prediction: Prediction) -> str:
        return f"{_format_entities(prediction['entities'])}  {excerpts(texts)}"


def _types_in(examples: Iterable[Example]) -> set[str]:
    return {entity.label for example in examples for entity in example.label.entities}


def _format_entities(entities: Iterable[dict[str, Any]]) -> str:
    return ", ".join(f"{entity['label']} {entity['text']!r}" for entity in entities) or "(none)"


def _suited_to_script(tokenizer: Tokenizer, examples: Sequence[Example]) -> Tokenizer:
    """Make each character a word, if the file has tagged a script without spaces in that way."""
    texts = [example.texts[0] for example in examples]
    runs = (len(run) for text in texts for run in re.findall(f"[{UNSPACED}]+", text))
    if max(runs, default=0) == 1 and sum(not text.isascii() for text in texts) > len(texts) / 2:
        return adapting.by_characters(tokenizer)
    return tokenizer


def _cutting_at_spans(
    tokenizer: Tokenizer, examples: Sequence[Example], located: Sequence[Located]
) -> Tokenizer | None:
    """Return a tokenizer that cuts words where the spans do, unless this one does so already."""
    prefixes, suffixes, spans = Counter[str](), Counter[str](), 0
    for example, tokens in zip(examples, located, strict=True):
        (text,) = example.texts
        spans += len(example.label.entities)
        words = word_spans(tokens).tolist() if tokens.begins_word.any() else []
        for start, end, _ in example.label.entities:
            prefixes.update(text[first:start] for first, last in words if first < start < last)
            suffixes.update(text[end:last] for first, last in words if first < end < last)
    if prefixes.total() + suffixes.total() <= USUAL_SLIPS * spans:
        return None
    first, last = (
        [affix for affix, _ in counts.most_common(adapting.MOST_AFFIXES)]
        for counts in (prefixes, suffixes)
    )
    shown = [*(f"{affix}-" for affix in first), *(f"-{affix}" for affix in last)]
    console.say(f"Spans begin or end inside words, so these are tagged apart: {listing(shown)}.")
    return adapting.cutting(tokenizer, first, last)


TASK = Tag()
