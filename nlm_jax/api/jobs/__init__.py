"""Each task's way from files to a trained model and its scores. Making a job checks its input."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from nlm_jax.api.jobs.bilm import BiLMJob
from nlm_jax.api.jobs.fine_tuning import FineTuningJob
from nlm_jax.api.jobs.job import Job
from nlm_jax.api.jobs.lm import LanguageModelJob
from nlm_jax.api.jobs.mlm import PreTrainingJob
from nlm_jax.api.jobs.start import FAMILIES, Begun, chosen_model
from nlm_jax.api.jobs.translate import TranslationJob
from nlm_jax.api.jobs.word2vec import Word2VecJob
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import as_settings
from nlm_jax.config.task_names import check_task
from nlm_jax.data.readers import READERS
from nlm_jax.errors import NlmError, listing
from nlm_jax.training.optimizers import check_optimizer, unused_settings

JOBS: dict[str, Callable[[RunConfig, Begun], Job]] = {
    **dict.fromkeys(READERS, FineTuningJob),
    "mlm": PreTrainingJob,
    "lm": LanguageModelJob,
    "translate": TranslationJob,
    "word2vec": Word2VecJob,
    "bilm": BiLMJob,
}
OF_CLASSES = ("data.label_columns", "data.label_separator", "train.class_weights")
NOT_OF_WORD2VEC = ("data.max_length", "model.dropout", "train.accumulate")
OF_ADAMW = tuple(
    f"optim.{name}" for name in ("name", "beta1", "beta2", "eps", "weight_decay", "ema")
)
ONLY_FOR = {
    "data.label": (*READERS, "translate"),
    **dict.fromkeys(OF_CLASSES, ("classify",)),
    "data.exact_labels": ("classify", "tag"),
    "data.prefix": ("translate",),
    "data.windows": ("classify", "regress"),
    **dict.fromkeys(("train.recipe", "train.folds", "train.freeze"), tuple(READERS)),
    "train.mask_share": ("mlm",),
    "train.whole_words": ("mlm",),
    "train.next_sentence": ("mlm",),
    "train.batch_tokens": ("lm", "translate", "word2vec", "bilm"),
    "train.label_smoothing": ("lm", "translate", "bilm"),
    "train.negatives": ("word2vec",),
    "train.subsample": ("word2vec",),
    **dict.fromkeys(NOT_OF_WORD2VEC + OF_ADAMW, tuple(task for task in JOBS if task != "word2vec")),
    "eval.lowercase": ("translate",),
    "eval.tokenize": ("translate",),
}


def prepare(config: RunConfig, kept_tokenizer: Path, stored: dict[str, Any] | None = None) -> Job:
    """A run that has begun has its `stored` config, and perhaps the tokenizer that it trained."""
    check_settings(config)
    return JOBS[config.task](config, Begun(kept_tokenizer, stored))


def applicable_settings(config: RunConfig) -> dict[str, Any]:
    """Those that had a bearing on a run."""
    idle = ["embed.", *(key for key, tasks in ONLY_FOR.items() if config.task not in tasks)]
    if config.task not in ("lm", "translate"):
        idle.append("decode.")
    idle += unused_settings(config.optim, config.code.optimizer)
    if not config.train.keep_best:
        idle.append("train.patience")
    if config.data.eval is not None:
        idle.append("data.eval_share")
    elif not config.data.eval_share:
        idle += ["train.eval_every", "train.keep_best"]
    found = {
        key: value
        for key, value in as_settings(config).items()
        if value not in (None, ()) and not key.startswith(tuple(idle))
    }
    longest = {"decode.max_answer_tokens": config.decode.max_answer_tokens}
    return found | longest if config.task == "answer" else found


def check_settings(config: RunConfig) -> None:
    """Refuse what cannot work, whatever the data."""
    check_task(config.task)
    unset = as_settings(RunConfig(config.task))
    stated = {key for key, value in as_settings(config).items() if value != unset.get(key)}
    if config.train.class_weights == "none":  # which suits every task
        stated.remove("train.class_weights")
    for key, tasks in ONLY_FOR.items():
        if config.task not in tasks and key in stated:
            raise NlmError(f"{key} is for {listing(tasks)}, not {config.task}.\nLeave it out.")
    if config.code.task and (of_classes := [key for key in OF_CLASSES if key in stated]):
        raise NlmError(f"{of_classes[0]} is not for a task of your own.\nLeave it out.")
    check_optimizer(config.optim, config.code.optimizer)
    if config.code.optimizer and config.task == "word2vec":
        raise NlmError("word2vec updates only the rows that it reads.\nLeave out the optimizer.")
    if config.train.batch_size and config.train.batch_tokens:
        raise NlmError(
            "Both train.batch_size and train.batch_tokens are set.\nSet one of them to auto."
        )
    if config.train.freeze and config.train.lora_rank:
        raise NlmError("train.freeze trains the head alone, and LoRA more.\nSet only one of them.")
    if config.data.train is None:
        raise NlmError("There is nothing to train on.\nName a file with --data.")
    chosen_model(config, FAMILIES[config.task])
