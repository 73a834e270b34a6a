"""The reader of each task whose examples are held in memory."""

from collections.abc import Callable
from functools import partial

from nlm_jax.config.run import DataConfig, Source
from nlm_jax.data.choices import read_choices
from nlm_jax.data.columns import Columns, as_trained
from nlm_jax.data.examples import Dataset, read_dataset
from nlm_jax.data.questions import read_questions
from nlm_jax.data.tagged import read_tagged

OF_LABELS = ("label_columns", "label_separator", "exact_labels")  # A model remembers these.
# Each takes the columns that the training file had, which are tried first.
Reader = Callable[[Source, DataConfig, Columns | None], Dataset]


def _remembering(read: Callable[[Source, DataConfig], Dataset]) -> Reader:
    """Of a reader that finds its own columns, only those that the user named are remembered."""

    def reader(source: Source, config: DataConfig, usual: Columns | None) -> Dataset:
        dataset = as_trained(partial(read, source), config, usual or Columns())
        dataset.columns = Columns(config.text, config.label)
        return dataset

    return reader


READERS: dict[str, Reader] = {
    "classify": lambda source, config, usual: read_dataset(source, config, "class", usual),
    "regress": lambda source, config, usual: read_dataset(source, config, "score", usual),
    "choose": _remembering(read_choices),
    "tag": _remembering(read_tagged),
    "answer": _remembering(read_questions),
}
