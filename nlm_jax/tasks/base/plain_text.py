"""What the tasks that learn from plain text share."""

from typing import ClassVar, NamedTuple

from nlm_jax.config.run import DataConfig, Source
from nlm_jax.data.columns import Columns
from nlm_jax.data.corpus import Corpus, read_corpus
from nlm_jax.tasks.base.job import announced
from nlm_jax.tasks.base.task import Summary, Task

SHOWN_OF_A_DOCUMENT = 200  # characters


class Part(NamedTuple):
    corpus: Corpus
    span: range  # of its characters


class PlainTextTask(Task):
    reads_conversations: ClassVar[bool] = False

    def read(self, source: Source, config: DataConfig, usual: Columns | None = None) -> Corpus:
        return read_corpus(source, config, usual, chats=self.reads_conversations)

    def summary(self, reading: Corpus) -> Summary:
        documents = (p.text[:SHOWN_OF_A_DOCUMENT] for p in reading.passages() if p.first)
        rows = ({"text": text, "label": None} for text in documents)
        return Summary(rows, characters=reading.characters)


def read_corpora(task: Task, data: DataConfig) -> tuple[Part, Part, dict[str, str | None]]:
    """The text to train on, the text to score on, and their fingerprints."""
    corpus = announced(task.read(data.train or "", data))
    trained_on, held_out = corpus.split(data.held_out_share)
    fingerprints = {"data.train": corpus.fingerprint, "data.eval": None}
    if data.eval is None:
        return Part(corpus, trained_on), Part(corpus, held_out), fingerprints
    other = announced(task.read(data.eval, data, corpus.columns))
    fingerprints["data.eval"] = other.fingerprint
    return Part(corpus, trained_on), Part(other, range(other.characters)), fingerprints
