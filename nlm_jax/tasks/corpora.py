"""The corpora of a run that learns from plain text, each divided into its two parts."""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from nlm_jax.config.run import DataConfig, Source
from nlm_jax.data.formats.locations import only
from nlm_jax.data.layouts.columns import Columns
from nlm_jax.data.layouts.corpus import Corpus
from nlm_jax.tasks.task import Summary, Task, announced

SHOWN_OF_A_DOCUMENT = 200  # characters


class Part(NamedTuple):
    corpus: Any  # a Corpus or, for a task that takes them, TokenArrays
    span: range  # of its characters, or of its tokens


class Corpora(NamedTuple):
    trained_on: list[Part]
    held_out: list[Part]  # the end of each of those, or each source of `data.eval`
    fingerprints: dict[str, str | None]

    @property
    def columns(self) -> Columns:
        return self.trained_on[0].corpus.columns

    def texts(self) -> Iterator[str]:
        """Yield the training texts, to train a tokenizer on."""
        return (text for corpus, span in self.trained_on for text in corpus.texts(span))


def corpus_summary(reading: Corpus) -> Summary:
    """Summarise a corpus by the start of each document."""
    documents = (p.text[:SHOWN_OF_A_DOCUMENT] for p in reading.passages() if p.first)
    rows = ({"text": text, "label": None} for text in documents)
    return Summary(rows, characters=reading.characters)


def read_corpora(task: Task, data: DataConfig) -> Corpora:
    """Read the text to train on and the text to score on, and take their fingerprints."""

    def read(given: Source, usual: Columns | None = None) -> list[Any]:
        is_mixed = "data.weights" in task.settings and not isinstance(given, str) and given
        sources = given if is_mixed else [only(given)]
        return [announced(task.read(source, data, usual)) for source in sources]

    corpora = read(data.train or "")
    splits = [corpus.split(data.held_out_share) for corpus in corpora]
    trained_on, held_out = (list(map(Part, corpora, spans)) for spans in zip(*splits, strict=True))
    fingerprints = {"data.train": _fingerprint(corpora), "data.eval": None}
    if data.eval is not None:
        others = read(data.eval, corpora[0].columns)
        held_out = [Part(other, other.whole) for other in others]
        fingerprints["data.eval"] = _fingerprint(others)
    return Corpora(trained_on, held_out, fingerprints)


def _fingerprint(corpora: list[Any]) -> str:
    first, *others = each = [corpus.fingerprint for corpus in corpora]
    return hashlib.sha256("".join(each).encode()).hexdigest() if others else first
