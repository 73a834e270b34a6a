"""The reader of each task whose examples are held in memory."""

from collections.abc import Callable

from nlm_jax.config.run import DataConfig, Source
from nlm_jax.data.choices import read_choices
from nlm_jax.data.columns import Columns
from nlm_jax.data.examples import Dataset, read_dataset
from nlm_jax.data.questions import read_questions
from nlm_jax.data.tagged import read_tagged

# Each takes the columns that the training file had, which are tried first.
READERS: dict[str, Callable[[Source, DataConfig, Columns | None], Dataset]] = {
    "classify": lambda source, config, usual: read_dataset(source, config, "class", usual),
    "regress": lambda source, config, usual: read_dataset(source, config, "score", usual),
    "choose": lambda source, config, _: read_choices(source, config),
    "tag": lambda source, config, _: read_tagged(source, config),
    "answer": lambda source, config, _: read_questions(source, config),
}
