"""Tagged texts in tokens, and the entities that a model finds in them."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.special
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from nlm_jax.data.batching.packing import EMPTY, Placement, fill_tokens, token_places
from nlm_jax.data.layouts.conll import OUTSIDE, Entity, entities_in
from nlm_jax.data.layouts.examples import Example
from nlm_jax.data.layouts.tagged import in_characters
from nlm_jax.evaluation.intervals import Scorer
from nlm_jax.evaluation.linear import LinearProblem
from nlm_jax.evaluation.metrics import Mistake, scores_of, worst, worst_classes_first
from nlm_jax.inference.forward import token_outputs_for
from nlm_jax.tasks.head_rows import Indices, WindowRows
from nlm_jax.tasks.task import Metrics
from nlm_jax.tokenizers.encoded import Located
from nlm_jax.training.interface import Batch

Logits = Float[np.ndarray, "tokens tags"]
Found = Sequence[list[Entity]]  # in each example
NO_TARGET = -1
# By whether a word is an entity's first and its last: its letter, or failing that the next.
LETTERS = {(True, True): "SBI", (True, False): "BI", (False, False): "I", (False, True): "EI"}


@dataclass(eq=False)
class TagRows(WindowRows):
    """Texts in overlapping windows, with a target for the first token of each word."""

    places: dict[str, int]  # of each tag among the head's outputs

    @cached_property
    def targets(self) -> Int[np.ndarray, " tokens"]:
        own = list(map(self._own_targets, self.examples, self.windowed.located))
        return self.windowed.spread(own, NO_TARGET)

    def _own_targets(self, example: Example, tokens: Located) -> Int[np.ndarray, " own"]:
        """Give each word's first token its tag. Each part of "U.S." is a word, as in raw text."""
        places = self.places
        firsts = np.flatnonzero(tokens.begins_word)
        targets, starts = np.full(len(tokens.spans), NO_TARGET), tokens.spans[firsts, 0]
        targets[firsts] = places.get(OUTSIDE, NO_TARGET)
        for entity in example.label.entities:
            first, end = np.searchsorted(starts, entity[:2])
            for word in range(first, end):
                wanted = (f"{c}-{entity.label}" for c in LETTERS[word == first, word == end - 1])
                targets[firsts[word]] = next((places[t] for t in wanted if t in places), NO_TARGET)
        return targets

    def fill(self, placement: Placement, length: int) -> Batch:
        places = token_places(self.encoded, placement, length)
        targets = np.where(places == EMPTY, NO_TARGET, self.targets[places])
        return {
            "inputs": fill_tokens(self.encoded, placement, length),
            "targets": np.maximum(targets, 0),
            "weights": (targets != NO_TARGET).astype(np.float32),
        }

    def features(self, module: Any, mesh: Mesh) -> Float[np.ndarray, "targets width"]:
        """Return what the head reads of each token that has a target."""
        return token_outputs_for(module.encoder, self.encoded, mesh)[self.targets != NO_TARGET]

    def linear_problem(self, losses: Callable[[Array, Array], Array], width: int) -> LinearProblem:
        known = self.targets != NO_TARGET
        weights = np.ones(known.sum(), np.float32)
        owners = self.owners.repeat(self.sizes)[known]
        return LinearProblem(losses, width, self.targets[known], weights, owners)


def word_tags(outputs: Logits, rows: TagRows, tags: Sequence[str]) -> Iterator[list[str]]:
    """Tag the file's own words. One that gave no token is outside every entity.

    One that begins inside a token, as a Thai letter may, goes on with that token's entity.
    """
    for number, tokens in enumerate(rows.windowed.located):
        chosen = outputs[rows.windowed.central(number)[tokens.begins_word]].argmax(-1)
        starts, ends = word_spans(tokens).T
        by_word: list[str] = []
        for start, end in rows.examples[number].label.words:
            if (at := bisect_left(starts, start)) < len(starts) and starts[at] < end:
                by_word.append(tags[chosen[at]])
            elif at and by_word and by_word[-1] != OUTSIDE and start < ends[at - 1]:
                letter, name = by_word[-1].split("-", 1)
                by_word[-1] = f"{'B' if letter in 'BS' else 'I'}-{name}"
                by_word.append(f"{'E' if letter in 'SE' else 'I'}-{name}")
            else:
                by_word.append(OUTSIDE)
        yield by_word


def entities_of(tags: Iterable[list[str]], examples: Sequence[Example]) -> Found:
    return [
        in_characters(entities_in(some), example.label.words)
        for example, some in zip(examples, tags, strict=True)
    ]


def in_raw_text(
    outputs: Logits, rows: TagRows, number: int, tags: Sequence[str]
) -> list[dict[str, Any]]:
    """Return an example's entities, with the tokenizer's words in place of a file's."""
    tokens, (text,) = rows.windowed.located[number], rows.examples[number].texts
    if not (firsts := np.flatnonzero(tokens.begins_word)).size:
        return []
    words = word_spans(tokens).tolist()
    scores = scipy.special.softmax(outputs[rows.windowed.central(number)[firsts]], axis=-1)
    by_words = entities_in([tags[place] for place in scores.argmax(-1)])
    return [
        {"text": text[start:end], "label": label, "start": start, "end": end}
        | {"score": float(scores[entity.start : entity.end].max(-1).mean())}
        for entity, (start, end, label) in zip(
            by_words, in_characters(by_words, words), strict=True
        )
    ]


def scorer_of(found: Found, examples: Sequence[Example]) -> Scorer:
    def tally(example: Example, entities: list[Entity]) -> tuple[int, ...]:
        true = set(example.label.entities)
        agree = np.equal(_iob2(example, true), _iob2(example, entities))
        return len(true.intersection(entities)), len(true), len(entities), sum(agree), len(agree)

    def scorer(some: Indices) -> Metrics:
        *counts, agreeing, words = tallies[some].sum(0)
        scores = scores_of(*counts)
        named = {name: float(getattr(scores, name)) for name in ("f1", "precision", "recall")}
        return named | {"accuracy": float(agreeing / max(words, 1))}

    tallies = np.array(list(map(tally, examples, found)))
    return scorer


def mistakes_in(found: Found, examples: Sequence[Example]) -> dict[str, Any]:
    def shown(example: Example, these: Sequence[Entity], others: Sequence[Entity]) -> str:
        text, extra = example.texts[0], (entity for entity in these if entity not in others)
        return ", ".join(f"{text[e.start : e.end]} ({e.label})" for e in extra)

    wrong = []
    # Each type has the numbers of entities that are exactly right, that are true, and found.
    counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3, int))
    for example, predicted in zip(examples, found, strict=True):
        true = example.label.entities
        for column, some in enumerate(({*true} & {*predicted}, {*true}, predicted)):
            for entity in some:
                counts[entity.label][column] += 1
        if differing := {*true} ^ {*predicted}:
            missed, extra = shown(example, true, predicted), shown(example, predicted, true)
            wrong.append(Mistake(example, missed, extra, len(differing)))
    by_type = ((name, *scores_of(*counts[name])) for name in sorted(counts))
    mistakes = worst("The worst mistakes", "entities that differ", "{}", wrong)
    return mistakes | worst_classes_first(by_type)


def commonest_tags(examples: Sequence[Example], train: Sequence[Example]) -> list[list[str]]:
    """Give each word its commonest tag in training."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for example in train:
        for word, tag in zip(_words(example), _iob2(example, example.label.entities), strict=True):
            counts[word][tag] += 1
    usual = {word: tags.most_common(1)[0][0] for word, tags in counts.items()}
    return [[usual.get(word, OUTSIDE) for word in _words(example)] for example in examples]


def word_spans(tokens: Located) -> Int[np.ndarray, "words 2"]:
    """Return the characters of each run of tokens that shares a tag."""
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
