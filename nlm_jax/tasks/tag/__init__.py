"""A tag for each word, read off its first token, and the entities that the tags mark."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import scipy.special
from jaxtyping import Int, PRNGKeyArray

from nlm_jax import console, ops
from nlm_jax.config.run import DataConfig, RunConfig, Source, TrainConfig
from nlm_jax.data.layouts.conll import OUTSIDE, with_prefixes
from nlm_jax.data.layouts.examples import Dataset, Example
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.data.layouts.tagged import read_tagged
from nlm_jax.data.reading import Columns
from nlm_jax.errors import NlmError, excerpts, listing
from nlm_jax.evaluation.calibration import Calibration, temperature_scaling
from nlm_jax.evaluation.intervals import Scorer
from nlm_jax.evaluation.linear import LinearProblem
from nlm_jax.hub import ModelSpec
from nlm_jax.tasks import heads
from nlm_jax.tasks.head_rows import is_labelled
from nlm_jax.tasks.heads import Sums, Traits
from nlm_jax.tasks.tag.affixes import cutting_at_spans, suited_to_script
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
    word_tags,
)
from nlm_jax.tasks.task import LoadedModel, Metrics, Prediction, Summary, Task
from nlm_jax.tokenizers.encoded import Located
from nlm_jax.training.interface import Batch

# By whether a word is an entity's first and its last: its letter, or failing that the next.
LETTERS = {(True, True): "SBI", (True, False): "BI", (False, False): "I", (False, True): "EI"}


@dataclass(frozen=True)
class Tag(Task):
    """A new head learns IOB2, whatever the file's scheme. A trained one keeps its own."""

    labels: tuple[str, ...] = ()

    name: ClassVar = "tag"
    settings: ClassVar = (*heads.SETTINGS, "data.exact_labels", "data.offsets")
    exported_output: ClassVar = "logits"
    has_classes: ClassVar = True
    input_layout: ClassVar = SentenceLayout()
    units: ClassVar = Calibration()
    metric_names: ClassVar = ("f1", "precision", "recall", "accuracy", "loss")
    traits: ClassVar = Traits(
        "gives each word its commonest tag in training, and a new word none",
        guess_reads_texts=True,
        probe_tokens=50_000,  # The probe keeps a vector for each.
    )

    strata = heads.one_stratum
    decisions = heads.no_decisions
    defaults = heads.defaults
    build = heads.build
    evaluate = heads.evaluate
    save = heads.save
    evaluate_file = heads.evaluate_file
    warm_up = heads.warm_up

    def read(self, source: Source, options: DataConfig, usual: Columns | None = None) -> Dataset:
        return heads.read_as_trained(read_tagged, source, options, usual)

    def classes_in(self, example: Example) -> Sequence[str]:
        return [entity.label for entity in example.label.entities]

    def summary(self, reading: Dataset) -> Summary:
        def row(example: Example) -> dict[str, Any]:
            (text,), entities = example.texts, example.label.entities
            label = [{"text": text[e.start : e.end]} | e._asdict() for e in entities]
            return {"text": text, "label": label}

        return heads.summary(self, reading, row)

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
        labelled = examples if is_labelled(examples) else ()
        return TagRows(examples, windowed, list(map(self._targets, labelled, windowed.located)))

    def encode_adapting(
        self, examples: Sequence[Example], spec: ModelSpec, max_length: int, config: RunConfig
    ) -> tuple[TagRows, ModelSpec]:
        """Make the tokenizer cut words where the spans do, since a word has one tag."""
        spec = replace(spec, tokenizer=suited_to_script(spec.tokenizer, examples))
        rows = self.encode(examples, spec, max_length, config)
        if tokenizer := cutting_at_spans(spec.tokenizer, examples, rows.windowed.located):
            spec = replace(spec, tokenizer=tokenizer)
            rows = self.encode(examples, spec, max_length, config)
        return rows, spec

    def _targets(self, example: Example, tokens: Located) -> Int[np.ndarray, " own"]:
        """Give each word's first token its tag. Each part of "U.S." is a word, as in raw text."""
        places, firsts = self._places, np.flatnonzero(tokens.begins_word)
        targets, starts = np.full(len(tokens.spans), NO_TARGET), tokens.spans[firsts, 0]
        targets[firsts] = places.get(OUTSIDE, NO_TARGET)
        for entity in example.label.entities:
            first, end = np.searchsorted(starts, entity[:2])
            for word in range(first, end):
                wanted = (f"{c}-{entity.label}" for c in LETTERS[word == first, word == end - 1])
                targets[firsts[word]] = next((places[t] for t in wanted if t in places), NO_TARGET)
        return targets

    def describe(self, rows: TagRows) -> str:
        counts = Counter(name for example in rows.examples for name in self.classes_in(example))
        return listing((f"{name!r} {n:,}" for name, n in sorted(counts.items())), 30)

    def loss(self, module: Any, batch: Batch, key: PRNGKeyArray | None) -> Sums:
        logits = module(**batch["inputs"], key=key)
        return heads.weighted(ops.cross_entropy(logits, batch["targets"]), batch)

    def linear_problem(self, rows: TagRows) -> LinearProblem:
        known = rows.targets != NO_TARGET
        targets, owners = rows.targets[known], rows.owners.repeat(rows.sizes)[known]
        weights = np.ones(len(targets), np.float32)
        return LinearProblem(ops.cross_entropy, len(self.labels), targets, weights, owners)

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

    def predict(self, model: LoadedModel, examples: Sequence[Texts]) -> list[Prediction]:
        if not examples:
            return []
        heads.check_count(model.spec, 1, examples)
        outputs, rows = heads.outputs_on(self, model, heads.unlabelled(examples))
        return [
            {"entities": in_raw_text(outputs, rows, n, self.tags)} for n in range(len(examples))
        ]

    def format_predictions(
        self, examples: Sequence[Texts], predictions: Sequence[Prediction]
    ) -> Iterable[str]:
        for texts, prediction in zip(examples, predictions, strict=True):
            yield f"{_format_entities(prediction['entities'])}  {excerpts(texts)}"


def _types_in(examples: Iterable[Example]) -> set[str]:
    return {entity.label for example in examples for entity in example.label.entities}


def _format_entities(entities: Iterable[dict[str, Any]]) -> str:
    return ", ".join(f"{entity['label']} {entity['text']!r}" for entity in entities) or "(none)"


TASK = Tag()
