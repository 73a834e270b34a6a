"""A branch: a new run that goes on from another's checkpoint, and inherits its settings."""

from typing import Any, NamedTuple, Self

from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import KEYS, apply, flatten
from nlm_jax.errors import NlmError, listing
from nlm_jax.files import user_path
from nlm_jax.training.run_folder import RunFolder

# One of each pair would win over the other, or be refused beside it.
RIVALS = {"train.steps": "train.epochs", "optim.warmup_steps": "optim.warmup"}


class Parent(NamedTuple):
    run: RunFolder
    step: int
    stored: dict[str, Any]  # its config.json

    @classmethod
    def named(cls, name: str) -> Self:
        place, _, step = name.rpartition("@")
        if not (place and step.isdecimal()):
            place, step = name, ""
        run = RunFolder(user_path(place)).fetched(with_model=False)
        if (stored := run.stored_config()) is None:
            raise NlmError(f"{place} is not a run folder.\nGive --from RUN@STEP.")
        if not (steps := run.checkpoint_steps()):
            raise NlmError(
                f"{place} has no checkpoint to branch from.\n"
                "To go on from its weights alone, give it as --model."
            )
        if not step or int(step) not in steps:
            raise NlmError(
                f"{name} names no checkpoint. Those of {place} are of steps {listing(steps, 40)}.\n"
                f"Give one, as in --from {place}@{steps[-1]}. train.keep_every keeps more."
            )
        return cls(run, int(step), stored)


def parent_of(config: RunConfig, run: RunFolder) -> Parent | None:
    """A branch needs its parent only until it has a checkpoint of its own."""
    if config.train.branch is None or run.results.exists() or run.checkpoint_steps():
        return None
    return Parent.named(config.train.branch)


def inherited(config: RunConfig, stored: dict[str, Any]) -> RunConfig:
    """With each setting that was stated for the stored run, and is not stated now."""
    before, left = flatten(stored), config.given | set(stored["automatic"])
    left |= {key for key, rival in RIVALS.items() if rival in config.given}
    left |= {"optim.cooldown_steps"} if "optim.schedule" in config.given else set()
    return apply(config, {key: before[key] for key in KEYS if key in before and key not in left})
