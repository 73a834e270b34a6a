"""A stored run's config.json, and the one upgrade of its earlier formats."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nlm_jax.config.architecture import UNSTATED, Unstated
from nlm_jax.config.presets import ALL_PRESETS
from nlm_jax.config.run import PATIENCE, ModelConfig, OptimConfig, RunConfig
from nlm_jax.config.settings import OPTIMIZER, apply, as_settings, flatten
from nlm_jax.files import FORMAT_VERSION

Stored = dict[str, Any]

# These divide a run's rows, which happens before its other automatic settings are resolved.
DIVIDING = (
    "train.recipe",
    "train.folds",
    "train.class_weights",
    "data.eval_share",
    "train.loss_on",
)
UNWRITABLE_IN_FORMAT_2 = "modernbert gemma3_text gpt_neox olmo2 phi3 smollm3 mixtral mt5"
HEADS_OF_FORMAT_1 = ("classify", "regress", "choose", "tag", "answer")


@dataclass(frozen=True)
class ResumeState:
    """What a run has kept since it began, and the rules by which it began."""

    stored: Stored | None = None
    tokenizer: Path | None = None  # which it trained for a preset
    format: int = FORMAT_VERSION  # by which its base model's folder is read
    joins_near_copies: bool = True
    adapts_tokenizer: bool = True
    scores_lone_classes: bool = False
    windows_long_conversations: bool = True
    reads_hard_negatives: bool = True
    reorders_dimensions: bool = True
    unwritable_architectures: tuple[str, ...] = ()


NEW_RUN = ResumeState()


def resume_state(stored: Stored | None, tokenizer: Path) -> ResumeState:
    """Return the rules of a run's format, on which its splits and its order of examples rest."""
    state = ResumeState(stored, tokenizer if tokenizer.exists() else None)
    if stored is None or stored["format_version"] > 2:
        return state
    return replace(
        state,
        format=stored["format_version"],
        joins_near_copies=False,
        adapts_tokenizer=False,
        scores_lone_classes=True,
        windows_long_conversations=False,
        reads_hard_negatives=False,
        reorders_dimensions=stored["format_version"] == 2,
        unwritable_architectures=tuple(UNWRITABLE_IN_FORMAT_2.split()),
    )


def upgraded(stored: Stored) -> Stored:
    """Fill in the settings that an earlier format left unsaid, with the values that it had."""
    if not {"task", "train", "optim", "automatic"} <= stored.keys():
        return stored
    data, train, optim = (dict(stored.get(table, {})) for table in ("data", "train", "optim"))
    automatic = list(stored["automatic"])
    if optim.get("name") == "muon" and "muon_on" not in optim:
        optim["muon_on"] = r"^(?!head\.output\.).*kernel$"
        automatic.append("optim.muon_on")
    if "lr_factors" not in optim:  # Every task then had the same defaults for these.
        usual = vars(OptimConfig())
        names = "warmup", "weight_decay", "lr_factors"
        automatic += [f"optim.{name}" for name in names if optim.get(name) == usual[name]]
    optim = vars(OptimConfig()) | optim
    if "loss_on" not in train and stored["task"] != "fit":
        # Every token had a loss, and no task had an optimizer or a patience of its own.
        train |= {"loss_on": "all" if stored["task"] == "lm" else None, "branch": None}
        automatic += ["train.loss_on", "optim.warmup_steps", "optim.cooldown_steps"]
        if train["patience"] == PATIENCE:
            automatic.append("train.patience")
        if optim["name"] == "adamw":
            automatic.append(OPTIMIZER)
    if "recipe" not in train and stored["task"] in HEADS_OF_FORMAT_1:
        train |= {"recipe": "plain", "folds": 0, "keep_best": True}
        data["windows"] = None
        automatic.append("train.recipe")
    if train.get("recipe") and "freeze_embeddings" not in train:
        train["freeze_embeddings"] = False
        automatic.append("train.freeze_embeddings")
    if stored["task"] == "classify" and "label_names" not in train:
        train |= {"label_names": False, "try_encoders": False}
        automatic.append("train.label_names")
    train = {"freeze_layers": 0} | train
    model = vars(ModelConfig()) | stored.get("model", {})
    tables = {"model": model, "data": data, "train": train, "optim": optim}
    return stored | tables | {"automatic": automatic}


def as_begun(asked: RunConfig, stored: Stored | None) -> RunConfig:
    """Add the choices that a run made for itself before it read its data."""
    if stored is None or stored["task"] != asked.task:
        return asked
    before, now = flatten(stored), as_settings(asked)
    chosen = (key for key in DIVIDING if key in stored["automatic"] and now[key] is None)
    settings = {key: before[key] for key in chosen}
    is_of_a_preset = before["model.name"] in ALL_PRESETS and "model.name" in stored["automatic"]
    if is_of_a_preset and not (asked.model.name or asked.code.network or asked.code.module):
        settings["model.name"] = before["model.name"]  # The task's usual one may have changed.
    if stored["format_version"] == 1:  # It took every row for an example.
        settings["data.keep_totals"] = True
    network: Any = asked.code.network
    is_unstated = isinstance(getattr(network, "attention_dropout", None), Unstated)
    if stored["format_version"] < 3 and is_unstated:  # The rate did not follow `dropout`.
        network = replace(network, attention_dropout=float(UNSTATED))
        asked = replace(asked, code=asked.code._replace(network=network))
    return apply(asked, settings)
