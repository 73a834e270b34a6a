"""One file a task: its targets, loss, metrics and predictions."""

from nlm_jax.tasks.classify import Classify
from nlm_jax.tasks.regress import Regress

SequenceTask = Classify | Regress
TASKS: dict[str, type[SequenceTask]] = {task.name: task for task in (Classify, Regress)}
