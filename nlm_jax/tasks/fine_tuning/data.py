"""A fine-tuning run's rows: read, checked, tokenised, and divided for training and scoring."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Float, Int

from nlm_jax import console
from nlm_jax.config.run import EVAL_SHARE, FOLDS, RunConfig
from nlm_jax.config.settings import apply, as_settings
from nlm_jax.data.languages import foreign_language
from nlm_jax.data.layouts.examples import OF_LABELS, Dataset, Example
from nlm_jax.data.near_copies import grouped
from nlm_jax.data.split import stratified_split
from nlm_jax.errors import NlmError, excerpt
from nlm_jax.hub import ModelSpec
from nlm_jax.tasks.base.job import NOTHING_HELD_OUT, announced
from nlm_jax.tasks.base.start import Begun, open_start
from nlm_jax.tasks.fine_tuning import cross_validation, reading_checks
from nlm_jax.tasks.fine_tuning.memory import Memory
from nlm_jax.tasks.fine_tuning.split import Split

if TYPE_CHECKING:
    from nlm_jax.tasks.fine_tuning.task import EncoderTask

SMALL_FILE = round(cross_validation.ENOUGH_ROWS / EVAL_SHARE)
WINDOW_LENGTH = 128  # short windows cost less, and give a small file more steps
NEVER_CUT = 2**30
Groups = Int[np.ndarray, " examples"]


class FineTuningData:
    _config: RunConfig

    def __init__(self, kind: "EncoderTask", asked: RunConfig, begun: Begun) -> None:
        """The data is checked first, since a model may take minutes to download."""
        data = kind.reading_config(asked.data)
        dataset = other = announced(kind.read(data.train or "", data))
        self.fingerprints = {"data.train": dataset.fingerprint(), "data.eval": None}
        kind = kind.with_several_labels() if dataset.multi_label else kind
        if data.eval is not None:
            other = announced(kind.read(data.eval, replace(data, group=None), dataset.columns))
            self.fingerprints["data.eval"] = other.fingerprint()
        self.columns = dataset.columns
        self.of_labels = {key: v for key in OF_LABELS if (v := getattr(data, key))}

        # A run of format 2 knew only exact copies, and keeps its splits and its tokenizer.
        self._joins_near_copies = is_new = begun.format > 2
        if asked.model.name is None and asked.code.network is None:
            asked = _with_encoder_for(dataset.examples, asked, begun)
        whole = dataset, other if data.eval is not None else None
        task, train, held_out = self._begin(kind, asked, *whole)
        every_text = (text for example in train for text in example.texts)
        start = open_start(task, self._config, every_text, "both", begun)
        if not start.config.head(task.name, task.outputs).output_bias:
            task, train, held_out = self._begin(kind, asked := _without_bias(asked, start), *whole)
            task, self.settings["train.recipe"] = task.without_bias(), "plain"
        config, share = self._config, self._config.data.held_out_share
        self.fingerprints["model.name"] = of_start = start.fingerprint()
        if start.is_trained and is_new:
            start = replace(start, tokenizer=task.suited(start.tokenizer, dataset.examples))
        if data.truncation_side:
            start = replace(start, tokenizer=start.tokenizer.truncating(data.truncation_side))
        self.start = start
        self.unknown = reading_checks.unknown_characters(start, train)
        if not self.is_plain:
            reading_checks.check_readable(start, self.unknown)
        trained = start.details.get("own_task", start.config.task), start.config.multi_label
        is_same = trained == (config.code.names()["task"] or task.name, task.multi_label)
        continued = is_same and task.continuing(start.config.labels)
        self.task, self.continues = continued or task, bool(continued)

        if self.continues and data.windows is None and start.details.get("windows"):
            self.settings["data.windows"] = True
            self._config = config = apply(asked, self.settings)
        self.memory = Memory(
            start,
            str(self.fingerprints["data.train"]),
            lambda share: _plainly_divided(dataset.examples, kind, share, near=False)[0],
        )
        usual = WINDOW_LENGTH if config.data.windows else task.usual_length
        positions = start.config.network.max_positions
        self.max_length = data.max_length or min(positions, usual or positions)
        groups, is_learned = self.groups(train), self.memory.holds(train)
        is_fresh = ~(np.isin(groups, groups[is_learned]) if is_new else is_learned)
        if not (self.is_plain or is_fresh.all()):  # the splits rest on it, so it must not change
            self.fingerprints["model.name"] = f"{of_start}-{is_fresh.sum()}"
        self._about_groups = _about(groups)
        if share and not self.is_plain:
            is_held_out = stratified_split(groups.tolist(), kind.strata(train), share) & is_fresh
            train, held_out = _divided(train, is_held_out)
            groups, is_fresh = groups[~is_held_out], is_fresh[~is_held_out]
        self.train_groups = groups
        self.train, self.held_out = self.split(train), self.split(held_out)

        self.folds: list[Bool[np.ndarray, " examples"]] = []
        if (count := config.train.folds) is None:
            evidence = round(self.task.evidence(train) * is_fresh.mean())
            count = cross_validation.usual_folds(self.train, evidence)
            self.settings["train.folds"] = count
        # No fold could learn a class that only its own rows have.
        self.has_only_lone_classes = is_new and bool((self.class_sizes(train) == 1).all())
        if count and not self.has_only_lone_classes:
            folds = cross_validation.held_out_folds(groups.tolist(), kind.strata(train), count)
            self.folds = [fold & is_fresh for fold in folds if (fold & is_fresh).any()]
        # These weights distort the probabilities, unless there are rows to calibrate them on.
        if self.settings.get("train.class_weights") == "rare" and not (self.folds or held_out):
            self.settings["train.class_weights"] = "none"
            self.task = self.task.unweighted()
            self.train, self.held_out = self.split(train), self.split([])

    def _begin(
        self, kind: "EncoderTask", asked: RunConfig, dataset: Dataset, other: Dataset | None
    ) -> tuple["EncoderTask", list[Example], list[Example]]:
        """Settle what needs no model: the task with its labels, and the rows as so far divided."""
        train, held_out = dataset.examples, other.examples if other else []
        self.is_plain = asked.train.recipe == "plain"
        self.settings = _usual_settings(asked, kind, len(train), len(held_out))
        self._config = config = apply(asked, self.settings)
        share = config.data.held_out_share
        if share and self.is_plain:  # before a preset's tokenizer is trained, on the rest
            train, held_out = _plainly_divided(train, kind, share, self._joins_near_copies)
        # A label of several is not held out by itself, so the head knows the whole file's.
        known = dataset.examples if kind.multi_label else train
        task = kind.from_examples(dataset.source, known, config.train)
        task.check_kind_of_labels(other or dataset)
        task.check(held_out)
        return task, train, held_out

    def split(self, examples: Sequence[Example]) -> Split:
        return self.task.split(examples, self.start, self.max_length, self._config)

    def fold(self, number: int) -> Split:
        return self.split(list(compress(self.train.examples, self.folds[number])))

    def without_fold(self, number: int) -> Split:
        return self.split(list(compress(self.train.examples, ~self.folds[number])))

    @cached_property
    def all_folds(self) -> Split:
        return self.split([e for fold in self.folds for e in compress(self.train.examples, fold)])

    def keys(self, examples: Sequence[Example], part: slice | None = None) -> list[Hashable]:
        """Equal for examples that the model cannot tell apart by this `part` of their texts."""
        is_cut = not (self._config.data.windows or self.task.reads_in_windows)
        length = self.max_length if is_cut else NEVER_CUT
        texts = [example.texts[part or self.task.kept_together] for example in examples]
        encoded = self.start.tokenizer.encode_all([(t,) for some in texts for t in some], length)
        each = (ids.tobytes() for ids in np.split(encoded.ids, encoded.offsets[1:]))
        return [tuple(next(each) for _ in some) for some in texts]

    def groups(self, examples: Sequence[Example], part: slice | None = None) -> Groups:
        """Number the groups whose examples must stay on one side of a split."""
        part = part or self.task.kept_together
        return _grouped(examples, self.keys(examples, part), part, self._joins_near_copies)

    def class_sizes(self, examples: Sequence[Example]) -> Float[np.ndarray, " examples"]:
        """Count the training groups that have each example's rarest class, if it has any."""
        groups = defaultdict(set)
        for example, group in zip(self.train.examples, self.train_groups, strict=True):
            for name in self.task.classes_in(example):
                groups[name].add(group)
        sizes = ((len(groups[name]) for name in self.task.classes_in(e)) for e in examples)
        return np.array([min(some, default=np.inf) for some in sizes])

    @cached_property
    def seen_in_both(self) -> list[Example]:
        """The held-out examples that are copies or near-copies of one that is trained on."""
        train, held_out = self.train.examples, self.held_out.examples
        is_seen = self.memory.holds(held_out)
        if held_out and (self.is_plain or self._config.data.eval):  # Our own split has none.
            both = [*train, *held_out]
            is_near = self._joins_near_copies and self._config.data.eval is not None
            groups = _grouped(both, self.keys(both, slice(None)), slice(None), is_near)
            is_seen |= groups[len(train) :] < len(train)
        return list(compress(held_out, is_seen))

    def describe(self) -> list[str]:
        """Each split's labels and truncation, and how the model is to be scored."""
        lines = []
        for name, split in (("Training", self.train), ("Evaluation", self.held_out)):
            if split.examples:
                cut, windows = split.truncated, len(split.sizes)
                covered = f"; long texts make {windows:,} windows in all" * (windows > len(cut))
                lines += [
                    f"{name} on {len(cut):,} examples: {split.describe()}",
                    f"  {cut.mean():.1%} truncated ({cut.sum():,}) at {self.max_length} tokens"
                    + covered,
                ]
        if not self.is_plain and (known := self.memory.holds(self.train.examples).sum()):
            lines.append(
                f"The starting model has learned {known:,} of these rows, so they cannot score it. "
                "Fresh rows can, in this file or as --eval-data."
            )
        if self.folds or (self.held_out.examples and not (self.is_plain or self._config.data.eval)):
            lines += self._about_groups
        if self.folds:
            purpose = "calibrate" if self.held_out.examples else "score and calibrate"
            lines.append(
                f"Every row trains the model. Then {len(self.folds)} of {FOLDS} folds are "
                f"cross-validated, to {purpose} it."
            )
        if not self.held_out.examples and self.has_only_lone_classes:
            return [*lines, "Each class has one row or group, so there is nothing to score on."]
        if not self.held_out.examples:
            return lines if self.folds else [*lines, NOTHING_HELD_OUT]
        both = self.seen_in_both
        lines.append(
            f"Texts in both splits, exactly or nearly: {len(both):,}"
            + (", which flatter the score" * bool(both))
        )
        return lines + [f"  {e.place}: {excerpt(' | '.join(e.texts))}" for e in both[:5]]


def _with_encoder_for(examples: Sequence[Example], config: RunConfig, begun: Begun) -> RunConfig:
    """The default encoder knows only English. A run that has begun keeps its own."""
    if begun.stored:
        is_chosen = begun.stored["model"]["name"] == reading_checks.MULTILINGUAL
        is_chosen &= "model.name" in begun.stored["automatic"]
    elif is_chosen := bool(language := foreign_language([" ".join(e.texts) for e in examples])):
        console.say(
            f"Many texts are not in English, but in a language with the code {language!r}. So the "
            f"encoder is {reading_checks.MULTILINGUAL}. To choose another, give --model."
        )
    return apply(config, {"model.name": reading_checks.MULTILINGUAL}) if is_chosen else config


def _grouped(
    examples: Sequence[Example], keys: Sequence[Hashable], part: slice, near: bool
) -> Groups:
    """Groups that the file names take the place of those that are found by similarity."""
    names = [example.group for example in examples]
    texts = ["\n".join(e.texts[part]) for e in examples] if near and not any(names) else None
    return np.array(grouped(keys, texts, names), int)


def _about(groups: Groups) -> list[str]:
    if (count := len(np.unique(groups))) == len(groups):
        return []
    return [
        f"The {len(groups):,} rows form {count:,} groups, by --group or as copies and near-copies. "
        "A group stays on one side of every split."
    ]


def _without_bias(config: RunConfig, start: ModelSpec) -> RunConfig:
    """A probe and a calibration are both folded into the head's bias, which a decoder's lacks."""
    if config.train.recipe == "adaptive":
        raise NlmError(
            f"The head of {start.name} has no bias, which the adaptive recipe needs.\n"
            "Leave out train.recipe."
        )
    return apply(config, {"train.recipe": "plain"})


def _usual_settings(
    config: RunConfig, kind: "EncoderTask", rows: int, eval_rows: int
) -> dict[str, Any]:
    """Values for the automatic settings that say how the rows are used."""
    data, train = config.data, config.train
    is_plain = train.recipe == "plain"
    # These settings are about evaluating during training, which needs rows that are held out.
    watches = train.eval_every or train.patience or train.keep_best
    is_free = data.eval is not None or (data.eval_share is None and not watches)
    is_small = rows < SMALL_FILE and eval_rows < cross_validation.ENOUGH_ROWS
    folds = train.folds is None and not is_plain and is_free and is_small
    usual = {
        "train.recipe": "adaptive",
        "data.eval_share": 0 if folds or train.folds else EVAL_SHARE,
        "train.folds": None if folds else 0,
        "train.keep_best": bool(is_plain or train.metric or train.patience),
        "train.class_weights": "rare" if kind.weighs_rare_classes and not is_plain else "none",
    }
    stated = as_settings(config)
    return {key: value for key, value in usual.items() if stated[key] is None}


def _plainly_divided(
    examples: list[Example], kind: "EncoderTask", share: float, near: bool
) -> tuple[list[Example], list[Example]]:
    """By the texts as they are written, which needs no tokenizer."""
    if not share:
        return examples, []
    texts = [example.texts[kind.kept_together] for example in examples]
    groups = _grouped(examples, texts, kind.kept_together, near).tolist()
    return _divided(examples, stratified_split(groups, kind.strata(examples), share))


def _divided(
    examples: Sequence[Example], is_held_out: Bool[np.ndarray, " examples"]
) -> tuple[list[Example], list[Example]]:
    return list(compress(examples, ~is_held_out)), list(compress(examples, is_held_out))
