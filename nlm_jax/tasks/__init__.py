"""One file a task: its targets, loss, metrics and predictions."""

from nlm_jax.tasks.answer import Answer
from nlm_jax.tasks.choose import Choose
from nlm_jax.tasks.classify import Classify
from nlm_jax.tasks.encoder_task import EncoderTask
from nlm_jax.tasks.multi_label import MultiLabel
from nlm_jax.tasks.regress import Regress
from nlm_jax.tasks.tag import Tag

FINE_TUNING: tuple[type[EncoderTask], ...] = (Classify, MultiLabel, Regress, Choose, Tag, Answer)


def encoder_task(name: str, multi_label: bool) -> type[EncoderTask]:
    wanted = name, multi_label and name == MultiLabel.name
    return next(task for task in FINE_TUNING if (task.name, task.multi_label) == wanted)
