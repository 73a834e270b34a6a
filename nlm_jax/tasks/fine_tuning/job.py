"""Fine-tuning an encoder: to classify, score, choose, tag or answer."""

import math
from collections import defaultdict
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.sharding import AbstractMesh
from jaxtyping import Bool, Int, PRNGKeyArray

from nlm_jax import console, hub
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.data.batching.order import ChainedOrder, FoldRun
from nlm_jax.data.batching.packing import Placement
from nlm_jax.data.layouts.examples import Example
from nlm_jax.errors import Diverged
from nlm_jax.evaluation.calibration import rescaled
from nlm_jax.inference import explanation
from nlm_jax.parameters import split_parameters
from nlm_jax.runtime import hosts
from nlm_jax.tasks.base.job import (
    Defaults,
    EvalResults,
    Load,
    PackedJob,
    describe_new,
    fine_tuning_rate,
    for_the_layout,
)
from nlm_jax.tasks.base.start import Begun
from nlm_jax.tasks.fine_tuning import cross_validation, reading_checks, verdict
from nlm_jax.tasks.fine_tuning.baselines import Trial, linear_baselines
from nlm_jax.tasks.fine_tuning.data import SMALL_FILE, FineTuningData
from nlm_jax.tasks.fine_tuning.fold_models import FoldModels
from nlm_jax.tasks.fine_tuning.probing import Probe
from nlm_jax.tasks.fine_tuning.sequence import Documents, Sequences
from nlm_jax.tasks.fine_tuning.split import Split
from nlm_jax.training.rehearsal import rehearse
from nlm_jax.training.run_folder import RunFolder
from nlm_jax.training.step import TrainStep

if TYPE_CHECKING:
    from nlm_jax.tasks.fine_tuning.task import EncoderTask

BEFORE_BERT_LR = 2e-3
EXPLAINED = 10  # of the report's mistakes
MOST_RELATIONS = 3  # entailment has three; a pair with more classes is two fields of one record
MOST_LINEAR_ROWS = 20_000  # that the probe and the baselines learn from


class FineTuningJob(PackedJob):
    task: "EncoderTask"

    def __init__(self, task: "EncoderTask", config: RunConfig, begun: Begun) -> None:
        self.data = data = FineTuningData(task, config, begun)
        start, task = data.start, data.task
        self.start, self.task, self.train = start, task, data.train
        self.fingerprints, self.max_length = data.fingerprints, data.max_length
        self.metric_names, self.sizes = task.metric_names, data.train.sizes
        self.loss_unit = task.scale**2

        has_new_head = start.is_trained and not data.continues
        # Frozen vectors do not hold how two texts relate, so a probe of that would fit noise.
        is_relation = len(data.columns.text) > 1 and task.outputs <= MOST_RELATIONS
        can_probe = task.probe_tokens > 0 and not is_relation
        self.probes = has_new_head and can_probe and not data.is_plain
        # Pooling by the mean takes a further block, for which a LoRA adapter has no place.
        can_pool = start.config.can_pool_by_mean and not config.train.lora_rank
        self.pools_by_block = (data.continues and start.config.has_pooling_layer) or (
            self.probes and isinstance(self.train, Sequences) and can_pool
        )
        self.new = start.missing_hidden_layer(task.name) + ["head.output"] * has_new_head
        self._probed: Probe | None = None
        self._fold_models = FoldModels()
        self.rereads_weights = bool(data.folds) or not data.is_plain

    def describe(self) -> list[str]:
        probed = ["The new head starts from a linear model of the frozen encoder's vectors."]
        return (probed if self.probes else describe_new(self.new)) + self.data.describe()

    def warnings(self) -> list[str]:
        data = self.data
        return reading_checks.warnings(data.start, data.unknown, data.train, data.max_length)

    def advice(self, config: RunConfig) -> Defaults:
        network, rows = self.start.config.network, len(self.train.examples)
        lr = fine_tuning_rate(network.width)
        # A small file has few steps to make its progress in, so each step goes further. Still
        # longer steps help a few rows of many classes, but they overfit two classes.
        if self.probes and rows < SMALL_FILE:
            classes = self.task.outputs if isinstance(self.train, Sequences) else 1
            lr *= 1.4 * np.clip(min(math.sqrt(384 / rows), classes / 3), 1, 2)
        settings = self.data.settings | {
            "train.batch_size": 16 if rows < SMALL_FILE else 32,
            "optim.lr": lr if isinstance(network, TransformerConfig) else BEFORE_BERT_LR,
            "optim.beta2": 0.999,
        }
        if not self.data.is_plain:
            settings["train.metric"] = self.task.usual_metric
        # Each window of a text shows its label again, so an epoch of them counts for several.
        in_windows = isinstance(self.train, Documents)
        epochs = max(1, round(3 * rows / len(self.train.sizes))) if in_windows else 3
        # A random head needs many steps to settle. After a probe few will do, though a wide
        # encoder needs more of them, because its rate is lower.
        after_probe = 3.6 * math.sqrt(rows) * max(1, network.width / 384)
        fewest = math.ceil(after_probe) if self.probes else 150
        # experiments/hardware_defaults.py backs a larger batch for classes of whole texts.
        is_whole = self.task.has_classes and isinstance(self.train, Sequences) and not in_windows
        is_partial = config.train.freeze or config.train.lora_rank
        grows = (
            self.probes and is_whole and isinstance(network, TransformerConfig) and not is_partial
        )
        return Defaults(settings, fewest, (epochs, 20), most_growth=4 if grows else 1)

    def load(self, config: RunConfig) -> Load:
        return super().load(config)._replace(models_kept=int(bool(self.data.folds)))

    def plan_batches(self) -> None:
        """The folds' batches are planned with the run's, so that they share its compiled step."""
        train, folds = self.config.train, self.data.folds
        self._legs = [
            FoldRun(np.arange(len(self.sizes)), self.order(self.config), train.steps or 0)
        ]
        self._legs += [cross_validation.leg_without(fold, self.train, train) for fold in folds]
        self._chain = ChainedOrder(self._legs)
        self.plan = self.plan_for(self._chain, self._chain.starts[-1])

    def initial_model(self) -> Any:
        return self._untrained(np.ones(len(self.train.examples), bool))

    def fill(self, placement: Placement, length: int) -> dict[str, Any]:
        return self.train.fill(placement, length)

    def loss(self, model: Any, batch: dict, key: PRNGKeyArray | None) -> tuple[Any, Any]:
        return self.train.loss(for_the_layout(model, batch), batch, key)

    def evaluate(self, model: Any) -> dict[str, float]:
        held_out = self.data.held_out
        return held_out.metrics(self._outputs(held_out, model)) if held_out.examples else {}

    def _outputs(self, split: Split, model: Any) -> np.ndarray:
        return split.outputs(self._in_label_units(model), self.mesh)

    def _in_label_units(self, model: Any) -> Any:
        """The model as it is used and saved, with the task's scaling folded into its last layer."""
        return rescaled(model, self.task.scale, self.task.shift)

    def _loaded(self) -> Any:
        name, start, config = self.task.name, self.start, self.config
        head = start.config.head(name, self.task.outputs, config.model.dropout, self.pools_by_block)
        return hub.build_classifier(
            start, self.network, self.mesh, name, head, self.new, config.train.seed
        )

    def _untrained(self, examples: Bool[np.ndarray, " examples"]) -> Any:
        """The model that a run on these training examples starts from."""
        model, task = self._loaded(), self.task
        if self.probes and not isinstance(self.mesh, AbstractMesh):
            rows, _ = self._sample
            return self._probe(model).started(model, examples[rows])
        if self.data.continues:
            return rescaled(model, 1 / task.scale, -task.shift / task.scale)
        return model

    @cached_property
    def _sample(self) -> tuple[Int[np.ndarray, " some"], Split]:
        """The training examples that linear models learn from. A brief run reads fewer."""
        examples, train = self.train.examples, self.config.train
        trained_on = max(SMALL_FILE, (train.steps or 0) * (train.batch_size or 0))
        trained_on = len(examples) if self.config.is_open_ended else trained_on
        affordable = self.task.probe_tokens * len(examples) // int(self.sizes.sum())
        shuffled = np.random.RandomState(0).permutation(len(examples))
        rows = np.sort(shuffled[: max(1, min(trained_on, affordable, MOST_LINEAR_ROWS))])
        is_whole = len(rows) == len(examples)
        return rows, self.train if is_whole else self.data.split([examples[row] for row in rows])

    def frozen_features(self) -> np.ndarray:
        """What the head would read of every training example, before any training."""
        assert isinstance(self.train, Sequences)
        return self.train.features(self._loaded(), self.mesh)

    def _probe(self, frozen: Any) -> Probe:
        if self._probed is None:
            with console.spinner("Reading the texts with the frozen encoder"):
                self._probed = self._sample[1].probe(frozen, self.mesh)
        return self._probed

    def finish(self, run: RunFolder, model: Any, step: TrainStep) -> tuple[Any, dict[str, float]]:
        """The trained model with its calibration folded in, and any cross-validated metrics."""
        data, metrics = self.data, {}
        if data.folds:
            parts = cross_validation.resumably(
                run, len(data.folds), lambda number: self._fold_outputs(number, step)
            )
            split, outputs = data.all_folds, data.all_folds.joined(parts)
            self._cross_validated = outputs if data.is_plain else split.cross_calibrated(outputs)
            metrics = split.metrics(self._cross_validated)
        if data.is_plain or not (data.folds or data.held_out.examples):
            return model, metrics
        if not data.folds:
            split, outputs = data.held_out, self._outputs(data.held_out, model)
        return rescaled(model, *split.calibration(outputs)), metrics

    def _fold_outputs(self, number: int, step: TrainStep) -> np.ndarray:
        leg, first = self._legs[1 + number], self._chain.starts[1 + number]
        console.say(f"Cross-validating: fold {number + 1} of {len(self.data.folds)}")
        start = split_parameters(self._untrained(~self.data.folds[number]))[1]
        schedule = cross_validation.schedule_steps(leg, self._legs[0].steps).tolist()
        batches = ((at, self.batch(first + n)[0]) for n, at in enumerate(schedule))
        with console.spinner(f"Training for {leg.steps:,} steps without it"):
            model = rehearse(step, start, batches, self.mesh)
        outputs = self._outputs(self.data.fold(number), model)
        if self._can_explain(model) and not self.data.held_out.examples:
            self._fold_models[number] = model
        if not np.isfinite(outputs).all():
            raise Diverged(
                f"The loss is not finite in fold {number + 1}.\n"
                "Start again in a new --out with a lower optim.lr."
            )
        return outputs

    def save(self, path: Path, model: Any) -> None:
        task, columns = self.task, self.data.columns
        details = task.details() | {"text": columns.text, "label": columns.label}
        details |= {"max_length": self.max_length} | self.data.of_labels
        if isinstance(self.train, Documents):
            details["windows"] = True
        model = self._in_label_units(model)
        self.export(path, model, details, labels=task.labels, multi_label=task.multi_label)

    def record_examples(self, run: RunFolder) -> None:
        if hosts.is_first():
            self.data.memory.save_with(self.train.examples, run.trained_on)

    def score(self, saved: Any, examples: int) -> EvalResults:
        data = self.data
        if data.held_out.examples:
            scored, outputs = data.held_out, data.held_out.outputs(saved, self.mesh)
            # An evaluation file gets the very figures that `nlm eval` gives for it.
            if not (data.is_plain or self.config.data.eval or data.folds):
                outputs = scored.cross_calibrated(outputs)
        elif data.folds:
            scored, outputs = data.all_folds, self._cross_validated
        else:
            return EvalResults({}, {})
        has_baselines = isinstance(scored, Sequences) and not data.is_plain
        baselines = self._baselines(scored) if has_baselines else {}
        found = verdict.findings(self.config, data, scored, outputs, baselines)
        if self._can_explain(saved):
            wrong = [example for example, *_ in found.for_report.get("mistakes", ())]
            found.for_report["explained"] = partial(self._explained, saved, scored, outputs, wrong)
        return found

    def _explained(
        self, saved: Any, scored: Split, outputs: np.ndarray, wrong: list[Example]
    ) -> dict[int, Any]:
        """Score the words of the worst mistakes, each in the model that made it."""
        in_windows, folds = isinstance(scored, Documents), self.data.folds
        if not wrong or (in_windows and len(wrong[0].texts) > 1):
            return {}
        places, wrong = {id(e): n for n, e in enumerate(scored.examples)}, wrong[:EXPLAINED]
        fold_of = np.repeat(range(len(folds)), [fold.sum() for fold in folds])
        by_fold: dict[int | None, list[int]] = defaultdict(list)
        for rank, example in enumerate(wrong):
            fold = None if self.data.held_out.examples else int(fold_of[places[id(example)]])
            if fold is None or fold in self._fold_models:
                by_fold[fold].append(rank)
        # They share one shape, and each costs about as much as two steps of training.
        row, found = int(self.data.split(wrong).sizes.max()), {}
        for fold, ranks in by_fold.items():
            model = saved if fold is None else self._fold_models[fold]
            explainer = explanation.Explainer(
                self.start, model, self.mesh, self.max_length, in_windows
            )
            for rank in ranks:
                texts, output = wrong[rank].texts, int(outputs[places[id(wrong[rank])]].argmax())
                words = explainer.explain(texts, output, 2 * explanation.FEWEST_POINTS, row)
                found[rank] = explanation.pieces_of(texts, explanation.as_fields(words))
        return found

    def _can_explain(self, model: Any) -> bool:
        """The first host writes the report alone, and cannot run a model that spans several."""
        return self.task.can_explain and explanation.can_explain(model) and not hosts.are_several()

    def _baselines(self, scored: Any) -> dict[str, Any]:
        data, (rows, train) = self.data, self._sample
        assert isinstance(train, Sequences)
        trials = [Trial(np.ones(len(rows), bool), np.ones(len(scored.examples), bool))]
        if not data.held_out.examples:
            fold_of = np.repeat(range(len(data.folds)), [fold.sum() for fold in data.folds])
            trials = [Trial(~fold[rows], fold_of == n) for n, fold in enumerate(data.folds)]
        frozen = None
        if self.start.is_trained:
            model = self._loaded()
            frozen = self._probe(model).features, scored.features(model, self.mesh)
        with console.spinner("Fitting the baselines"):
            return linear_baselines(train, scored, trials, frozen)
