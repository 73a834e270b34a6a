"""What may change when a run is resumed, extended or branched, and the refusal of anything else."""

import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

from nlm_jax import console
from nlm_jax.config.run import OptimConfig, RunConfig
from nlm_jax.config.settings import CODE, KEYS, apply, as_settings, automatic_settings, flatten
from nlm_jax.errors import NlmError, listing
from nlm_jax.files import read_json, user_path
from nlm_jax.training.config import TrainerConfig
from nlm_jax.training.run_folder import RunFolder


def _keys(section: str, names: str = "") -> set[str]:
    if names:
        return {f"{section}.{name}" for name in names.split()}
    return {key for key in KEYS if key.startswith(f"{section}.")}


LENGTH = _keys("train", "steps epochs")
MAY_CHANGE = (
    _keys("mesh")
    | _keys("train", "accumulate rematerialize attention_kernel export_dtype profile")
    | _keys("train", "log_every checkpoint_every keep_every watch_every round_shapes deterministic")
)
# One of each pair would win over the other, or be refused beside it.
RIVALS = {"train.steps": "train.epochs", "optim.warmup_steps": "optim.warmup"}
# None of these changes the shape of the state, or the place in the data that a step stands for.
IN_A_BRANCH = (
    LENGTH
    | _keys("decode")
    | _keys("eval")
    | _keys("optim") - _keys("optim", "name ema")
    | _keys("model", "dropout attention_dropout balancing_weight z_loss")
    | _keys("train", "branch seed precision label_smoothing mask_share")
    | _keys("train", "eval_every metric keep_best patience")
    | _keys("data", "weights")
)


class Parent(NamedTuple):
    """The checkpoint from which a branch goes on."""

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
        return cls(run, int(step), _up_to(int(step), stored))


def _up_to(step: int, stored: dict[str, Any]) -> dict[str, Any]:
    """Add to a config.json the weights that its mixture of sources has had up to a step."""
    stages = [*stored.get("earlier_weights", []), [step, stored["data"].get("weights")]]
    last = next(number for number, (until, _) in enumerate(stages) if until >= step)
    return stored | {"earlier_weights": [*stages[:last], [step, stages[last][1]]]}


def inherited(config: RunConfig, stored: dict[str, Any]) -> RunConfig:
    """Add each setting that was stated for the stored run, and is not stated now."""
    before = flatten(stored)
    left = {*config.given, *stored["automatic"]}
    left |= {key for key, rival in RIVALS.items() if rival in config.given}
    if "optim.schedule" in config.given:
        left.add("optim.cooldown_steps")
    return apply(config, {key: before[key] for key in KEYS if key in before and key not in left})


def as_before(
    config: RunConfig, asked: RunConfig, stored: dict[str, Any], free: Collection[str] = ()
) -> RunConfig:
    """Keep what was worked out once, even if this machine or release would choose otherwise."""
    before = flatten(stored)
    kept = set(automatic_settings(asked)) & set(stored["automatic"]) - MAY_CHANGE - set(free)
    if asked.train.epochs not in (None, before["train.epochs"]):
        kept.discard("train.steps")
    if "optim.warmup" in asked.given and asked.optim.warmup != before["optim.warmup"]:
        kept.discard("optim.warmup_steps")
    return apply(config, {key: before[key] for key in kept})


def extended(config: RunConfig, stored: dict[str, Any], run: RunFolder) -> RunConfig:
    """Allow a longer run, if its steps so far had the learning rates that they would now have."""
    earlier, steps = _stored_schedule(stored), run.checkpoint_steps()
    change = f"train.steps was {earlier.steps}, and is now {config.train.steps}"
    refusal = f"{run.name} cannot be extended, and is left as it is: {change}, but"
    if run.results.exists() and not steps:
        start = "the module that it returns" if config.task == "fit" else "it as --model"
        raise NlmError(f"{refusal} its checkpoints are gone.\nStart a new run, with {start}.")
    if not steps:
        return config
    if run.results.exists() and read_json(run.results)["steps"] < earlier.steps:
        raise NlmError(
            f"{refusal} it stopped early.\nBranch from it, with "
            f"--from {run.name}@{steps[-1]} --set train.patience=0 and a new --out."
        )
    config = _with_warmup_of(earlier, config)
    rates = {s.learning_rate(steps[-1] - 1) for s in (earlier, TrainerConfig.of(config))}
    if len(rates) > 1:
        raise NlmError(
            f"{refusal} its {config.optim.schedule} schedule has already lowered the learning rate."
            f"\nBranch from a checkpoint instead, with --from {run.name}@STEP and a new --out. It "
            f"has steps {listing(steps)}. A run with optim.schedule=constant can be extended."
        )
    console.say(f"Extending {run.name} from {earlier.steps:,} to {config.train.steps:,} steps.")
    return config


def branched(config: RunConfig, asked: RunConfig, parent: Parent) -> RunConfig:
    """Continue the schedule from the parent's step. A cool-down begins no earlier than that."""
    earlier, step, steps = _stored_schedule(parent.stored), parent.step, config.train.steps or 0
    if steps < step:
        raise NlmError(
            f"train.steps is {steps}, but the branch begins at step {step}.\n"
            f"It counts the parent's steps too, so set it to {step + steps} for {steps} more."
        )
    config, was = _with_warmup_of(earlier, config), earlier.learning_rate(step)
    if step == steps or config.code.optimizer:
        return config
    if config.optim.schedule == "wsd" and not asked.optim.cooldown_steps:
        is_falling = earlier.optim.schedule == "wsd" and earlier.steps == steps
        if not is_falling and TrainerConfig.of(config).learning_rate(step) < (config.optim.lr or 0):
            config = apply(config, {"optim.cooldown_steps": steps - step})
    if (now := TrainerConfig.of(config).learning_rate(step)) != was and step < earlier.steps:
        console.say(f"At step {step:,} the learning rate changes from {was:.3g} to {now:.3g}.")
    return config


def _with_warmup_of(earlier: TrainerConfig, config: RunConfig) -> RunConfig:
    """Keep the length of a warm-up that is a share of the steps, and would grow with them."""
    is_same = config.optim.warmup_steps is None and config.optim.warmup == earlier.optim.warmup
    if config.code.optimizer or not is_same:
        return config
    return apply(config, {"optim.warmup_steps": earlier.warmup_steps})


def _stored_schedule(stored: dict[str, Any]) -> TrainerConfig:
    return TrainerConfig(steps=stored["train"]["steps"], optim=OptimConfig(**stored["optim"]))


def changed_settings(
    config: RunConfig, before: dict[str, Any], ignored: Collection[str] = ()
) -> list[str]:
    """Describe each setting that differs from the stored one."""
    no_code = dict.fromkeys(CODE, "none")
    now, before = no_code | json.loads(json.dumps(as_settings(config))), no_code | before
    return [
        f"{key} was {_shown(before[key])}, and is now {_shown(value)}"
        for key, value in now.items()
        if key not in MAY_CHANGE and key not in ignored and before.get(key, value) != value
    ]


def check_resume(
    config: RunConfig,
    asked: RunConfig,
    stored: dict[str, Any],
    run: RunFolder,
    parent: Parent | None,
    changes: Sequence[str],
    ignored: Collection[str] = (),
) -> RunConfig:
    """Return the config with which a stored run goes on. `changes` describe its changed inputs."""
    config = as_before(config, asked, stored, ignored)
    is_stated = asked.train.steps or asked.train.epochs
    extends = not parent and is_stated and config.train.steps > stored["train"]["steps"]
    free = IN_A_BRANCH if parent else LENGTH if extends else set()
    changes = [*changes, *changed_settings(config, flatten(stored), {*ignored, *free})]
    listed = "".join(f"\n  {change}" for change in changes)
    if changes and parent:
        raise NlmError(
            f"A branch of {parent.run.name} keeps its model, its kind of optimizer and its place "
            f"in the data, but:{listed}\n"
            f"Undo the change. Or take its weights alone, with --model {config.train.branch}."
        )
    if changes:
        raise NlmError(
            f"{run.name} holds a different run, which is left as it is:{listed}\n"
            "Undo the change to resume it, or give a new --out."
        )
    if parent:
        return branched(config, asked, parent)
    return extended(config, stored, run) if extends else config


def _shown(value: Any) -> str:
    return "auto" if value is None else str(value)
