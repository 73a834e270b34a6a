"""The registry of tasks. Each is a module or package here, whose `TASK` says all about it.

`task` has the interface, and the other modules have what several tasks share.
"""

import importlib
from typing import TYPE_CHECKING

from nlm_jax.config.run import RunConfig
from nlm_jax.errors import NlmError, suggestion

if TYPE_CHECKING:
    from nlm_jax.tasks.task import Task

# They are imported on first use, so that `nlm --help` can list them without loading JAX.
TASK_NAMES = (
    "classify",
    "regress",
    "choose",
    "tag",
    "answer",
    "embed",
    "mlm",
    "lm",
    "translate",
    "denoise",
    "word2vec",
    "bilm",
    "distill",
)


def task_named(name: str) -> "Task":
    if name not in TASK_NAMES:
        raise NlmError(f"{name} is not a task. {suggestion(name, TASK_NAMES)}")
    return importlib.import_module(f"{__name__}.{name}").TASK


def all_tasks() -> "list[Task]":
    return list(map(task_named, TASK_NAMES))


def task_of(config: RunConfig) -> "Task":
    """Return the user's own task, or else the one that the config names."""
    from nlm_jax.tasks.custom import CustomTask

    return CustomTask(config.code.task) if config.code.task else task_named(config.task)
