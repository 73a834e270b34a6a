"""Tagged texts in tokens: their targets, the entities that a model finds, and its scores."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import scipy.special
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from nlm_jax import ops
from nlm_jax.data.batching.packing import EMPTY, Placement, fill_tokens, token_places
from nlm_jax.data.layouts.entities import OUTSIDE, Entity, entities_in
from nlm_jax.data.layouts.examples import Example
from nlm_jax.data.layouts.tagged import in_characters
from nlm_jax.errors import listing
from nlm_jax.evaluation import metrics
from nlm_jax.evaluation.calibration import Calibration, temperature_scaling
from nlm_jax.evaluation.intervals import Scorer
from nlm_jax.evaluation.mistakes import Mistake, worst, worst_classes_first
from nlm_jax.inference.forward import token_features_for, token_outputs_for
from nlm_jax.models import TokenClassifier
from nlm_jax.tasks.fine_tuning.linear import LinearProblem
from nlm_jax.tasks.fine_tuning.probing import Probe
from nlm_jax.tasks.fine_tuning.split import Split
from nlm_jax.tokenizers.located import Located
from nlm_jax.tokenizers.windows import Windowed

Logits = Float[np.ndarray, "tokens tags"]
NO_TARGET = -1

if TYPE_CHECKING:
    from nlm_jax.tasks.tag import Tag


class TaggedTexts(Split):
    def __init__(self, task: "Tag", examples: Sequence[Example], windowed: Windowed) -> None:
        self.task, self.examples, self._windowed = task, examples, windowed
        self.sizes, self.truncated = windowed.encoded.lengths, np.zeros(len(examples), bool)

    @cached_property
    def _targets(self) -> Int[np.ndarray, " tokens"]:
        """Raw text is cut at punctuation too, so each part of "U.S." learns a tag of its own."""

        def of(example: Example, tokens: Located) -> np.ndarray:
            targets, first = np.full(len(tokens.spans), NO_TARGET), tokens.begins_word
            targets[first] = self.task.targets(tokens.spans[first, 0], example.label.entities)
            return targets

        return self._windowed.spread(
            list(map(of, self.examples, self._windowed.located)), NO_TARGET
        )

    @property
    def owners(self) -> Int[np.ndarray, " windows"]:
        return self._windowed.owners

    def describe(self) -> str:
        counts = Counter(e.label for example in self.examples for e in example.label.entities)
        return listing((f"{name!r} {n:,}" for name, n in sorted(counts.items())), 30)

    def fill(self, placement: Placement, length: int) -> dict[str, Any]:
        places = token_places(self._windowed.encoded, placement, length)
        targets = np.where(places == EMPTY, NO_TARGET, self._targets[places])
        return {
            "inputs": fill_tokens(self._windowed.encoded, placement, length),
            "targets": np.maximum(targets, 0),
            "weights": (targets != NO_TARGET).astype(np.float32),
        }

    def losses(
        self, outputs: Float[Array, "rows length tags"], batch: dict
    ) -> Float[Array, "rows length"]:
        return ops.cross_entropy(outputs, batch["targets"])

    def outputs(self, model: TokenClassifier, mesh: Mesh) -> Logits:
        return token_outputs_for(model, self._windowed.encoded, mesh)

    def probe(self, model: TokenClassifier, mesh: Mesh) -> Probe:
        known = self._targets != NO_TARGET
        targets, owners = self._targets[known], self.owners.repeat(self.sizes)[known]
        weights = np.ones(len(targets), np.float32)
        problem = LinearProblem(ops.cross_entropy, self.task.outputs, targets, weights, owners)
        return Probe(token_features_for(model, self._windowed.encoded, mesh)[known], problem)

    def calibration(self, outputs: Logits) -> Calibration:
        known = self._targets != NO_TARGET
        return temperature_scaling(outputs[known], self._targets[known])

    def word_tags(self, outputs: Logits) -> Iterator[list[str]]:
        """For the file's own words. One that gave no token is outside every entity.

        One that begins inside a token, as a Thai letter may, goes on with that token's entity.
        """
        tags = self.task.tags
        for number, tokens in enumerate(self._windowed.located):
            chosen = outputs[self._windowed.central(number)[tokens.begins_word]].argmax(-1)
            (starts, ends), by_word = word_spans(tokens).T, list[str]()
            for start, end in self.examples[number].label.words:
                if (at := bisect_left(starts, start)) < len(starts) and starts[at] < end:
                    by_word.append(tags[chosen[at]])
                elif at and by_word and by_word[-1] != OUTSIDE and start < ends[at - 1]:
                    letter, name = by_word[-1].split("-", 1)
                    by_word[-1] = f"{'B' if letter in 'BS' else 'I'}-{name}"
                    by_word.append(f"{'E' if letter in 'SE' else 'I'}-{name}")
                else:
                    by_word.append(OUTSIDE)
            yield by_word

    def entities(self, tags: Iterable[list[str]]) -> list[list[Entity]]:
        return [
            in_characters(entities_in(some), example.label.words)
            for example, some in zip(self.examples, tags, strict=True)
        ]

    def metrics(self, outputs: Logits) -> dict[str, float]:
        known = self._targets != NO_TARGET
        logs = scipy.special.log_softmax(outputs[known].astype(np.float64), axis=-1)
        loss = -np.take_along_axis(logs, self._targets[known, None], -1).sum() / max(len(logs), 1)
        return self.scorer(outputs)(np.arange(len(self.examples))) | {"loss": float(loss)}

    def scorer(self, outputs: Logits) -> Scorer:
        return self._scorer_of(self.entities(self.word_tags(outputs)))

    def counts(self, found: Sequence[list[Entity]]) -> dict[str, Int[np.ndarray, "3"]]:
        """For each type: the entities that are exactly right, the true ones, and those found."""
        counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3, int))
        for example, entities in zip(self.examples, found, strict=True):
            true = set(example.label.entities)
            for column, some in enumerate((true.intersection(entities), true, entities)):
                for entity in some:
                    counts[entity.label][column] += 1
        return dict(sorted(counts.items()))

    def _scorer_of(self, found: Sequence[list[Entity]]) -> Scorer:
        def tally(example: Example, entities: list[Entity]) -> tuple[int, ...]:
            true = set(example.label.entities)
            agree = np.equal(_iob2(example, true), _iob2(example, entities))
            return (
                len(true.intersection(entities)),
                len(true),
                len(entities),
                sum(agree),
                len(agree),
            )

        def of(rows: Int[np.ndarray, " rows"]) -> dict[str, float]:
            *counts, agreeing, words = tallies[rows].sum(0)
            scores = metrics.scores_of(*counts)
            named = {name: float(getattr(scores, name)) for name in ("f1", "precision", "recall")}
            return named | {"accuracy": float(agreeing / max(words, 1))}

        tallies = np.array(list(map(tally, self.examples, found)))
        return of

    def predictions(self, outputs: Logits) -> list[dict[str, Any]]:
        return [{"entities": self._in_raw_text(n, outputs)} for n in range(len(self.examples))]

    def _in_raw_text(self, number: int, outputs: Logits) -> list[dict[str, Any]]:
        tokens, (text,) = self._windowed.located[number], self.examples[number].texts
        if not (firsts := np.flatnonzero(tokens.begins_word)).size:
            return []
        words = word_spans(tokens).tolist()
        scores = scipy.special.softmax(outputs[self._windowed.central(number)[firsts]], axis=-1)
        by_words = entities_in([self.task.tags[place] for place in scores.argmax(-1)])
        return [
            {"text": text[start:end], "label": label, "start": start, "end": end}
            | {"score": float(scores[entity.start : entity.end].max(-1).mean())}
            for entity, (start, end, label) in zip(
                by_words, in_characters(by_words, words), strict=True
            )
        ]

    def mistakes(self, outputs: Logits) -> dict[str, Any]:
        def only_in(example: Example, these: Sequence[Entity], others: Sequence[Entity]) -> str:
            text, extra = example.texts[0], (entity for entity in these if entity not in others)
            return ", ".join(f"{text[e.start : e.end]} ({e.label})" for e in extra)

        found = self.entities(self.word_tags(outputs))
        wrong = (
            Mistake(e, only_in(e, true, predicted), only_in(e, predicted, true), len(differing))
            for e, predicted in zip(self.examples, found, strict=True)
            if (differing := {*(true := e.label.entities)} ^ {*predicted})
        )
        classes = ((name, *metrics.scores_of(*n)) for name, n in self.counts(found).items())
        mistakes = worst("The worst mistakes", "entities that differ", "{}", wrong)
        return mistakes | worst_classes_first(classes)

    def baseline(self, train: Self) -> dict[str, float]:
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for example in train.examples:
            for word, tag in zip(
                _words(example), _iob2(example, example.label.entities), strict=True
            ):
                counts[word][tag] += 1
        usual = {word: tags.most_common(1)[0][0] for word, tags in counts.items()}
        guesses = ([usual.get(word, OUTSIDE) for word in _words(e)] for e in self.examples)
        return self._scorer_of(self.entities(guesses))(np.arange(len(self.examples)))


def word_spans(tokens: Located) -> Int[np.ndarray, "words 2"]:
    """The characters of each run of tokens that shares a tag."""
    firsts = np.flatnonzero(tokens.begins_word)
    ends = np.maximum.reduceat(tokens.spans[:, 1] * (np.diff(tokens.spans)[:, 0] > 0), firsts)
    return np.stack([tokens.spans[firsts, 0], ends], axis=1)


def _words(example: Example) -> list[str]:
    return [example.texts[0][start:end] for start, end in example.label.words]


def _iob2(example: Example, entities: Iterable[Entity]) -> list[str]:
    starts = [start for start, _ in example.label.words]
    tags = [OUTSIDE] * len(starts)
    for entity in entities:
        first, end = bisect_left(starts, entity.start), bisect_left(starts, entity.end)
        tags[first:end] = [f"{'I' if n else 'B'}-{entity.label}" for n in range(end - first)]
    return tags
