"""Which settings bear on which task, and the refusal of those that cannot work."""

from typing import Any

from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import as_settings, stated_settings
from nlm_jax.errors import NlmError, listing
from nlm_jax.tasks import all_tasks, task_of
from nlm_jax.tasks.base_model import chosen_model
from nlm_jax.tasks.task import Task
from nlm_jax.training.optimizers import check_optimizer, unused_settings
from nlm_jax.training.partition import check_lora


def applicable_settings(config: RunConfig) -> dict[str, Any]:
    """Return the settings that had a bearing on a run."""
    task = task_of(config)
    idle = ["embed.", "decode.", *_for_other_tasks(task)]
    idle += unused_settings(config.optim, config.code.optimizer)
    if not config.train.keep_best:
        idle.append("train.patience")
    if config.data.eval is not None:
        idle.append("data.eval_share")
    elif not config.data.eval_share:
        idle += ["train.eval_every", "train.keep_best"]
    return {
        key: value
        for key, value in as_settings(config).items()
        if value not in (None, ())
        and (key.startswith(task.inference_settings) or not key.startswith(tuple(idle)))
    }


def check_settings(config: RunConfig) -> None:
    """Refuse what cannot work, whatever the data."""
    task = task_of(config)
    for key in sorted(stated_settings(config) & _for_other_tasks(task)):
        takers = (other.name for other in all_tasks() if key in other.settings)
        raise NlmError(f"{key} is for {listing(takers, 20)}, not {task.name}.\nLeave it out.")
    task.check_settings(config)
    check_optimizer(config.optim, config.code.optimizer)
    if config.train.batch_size and config.train.batch_tokens:
        raise NlmError(
            "Both train.batch_size and train.batch_tokens are set.\nSet one of them to auto."
        )
    if config.train.freeze and config.train.lora_rank:
        raise NlmError("train.freeze trains the head alone, and LoRA more.\nSet only one of them.")
    check_lora(config.train)
    if config.data.train is None:
        raise NlmError("There is nothing to train on.\nName a file with --data.")
    if config.code.module is None:
        chosen_model(task, config)


def _for_other_tasks(task: Task) -> set[str]:
    return {key for other in all_tasks() for key in other.settings} - set(task.settings)
