"""What the readers find in a source, as plain lists that a test can compare."""

from nlm_jax.config.run import DataConfig
from nlm_jax.data.layouts.examples import read_dataset
from nlm_jax.data.layouts.inputs import Inputs
from nlm_jax.data.reading import Columns
from nlm_jax.tasks import task_named


def rows_of(dataset):
    return [(*example.texts, example.label) for example in dataset.examples]


def rows(source, kind="class", **config):
    return rows_of(read_dataset(str(source), DataConfig(**config), kind))


def entities(dataset):
    return [[(e.texts[0][a:b], name) for a, b, name in e.label.entities] for e in dataset.examples]


def input_texts(task, source, **config):
    layout = task_named(task).input_layout
    (part,) = Inputs(layout, str(source), DataConfig(**config), Columns()).parts()
    return [one.texts for one in part]
