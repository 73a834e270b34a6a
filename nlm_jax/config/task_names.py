"""The names of the tasks. They are apart from the tasks, so that reading a file needs no JAX."""

from nlm_jax.errors import NlmError, suggestion

FINE_TUNED = ("classify", "regress", "choose", "tag", "answer")
TASK_NAMES: tuple[str, ...] = (*FINE_TUNED, "mlm", "lm", "translate", "word2vec", "bilm")


def check_task(task: str) -> None:
    if task not in TASK_NAMES:
        raise NlmError(f"{task} is not a task. {suggestion(task, TASK_NAMES)}")
