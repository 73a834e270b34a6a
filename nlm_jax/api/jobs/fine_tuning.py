"""Fine-tuning an encoder: to classify, score, choose, tag or answer."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Bool, Int

from nlm_jax import console
from nlm_jax.api.jobs import cross_validation, reading_checks, verdict
from nlm_jax.api.jobs.fine_tuning_data import SMALL_FILE, FineTuningData
from nlm_jax.api.jobs.history import training_order
from nlm_jax.api.jobs.job import Advice, Findings, describe_new, training_config
from nlm_jax.api.jobs.start import Begun
from nlm_jax.config.architecture import Pooling, TransformerConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.data.order import ChainedOrder, Leg, Order
from nlm_jax.errors import Diverged
from nlm_jax.hub.blueprint import ON_TOKENS
from nlm_jax.models.cost import block_activation_bytes, training_flops
from nlm_jax.parameters import split_parameters
from nlm_jax.sharding import row_devices
from nlm_jax.tasks.baselines import Trial, linear_baselines
from nlm_jax.tasks.encoder_task import Split
from nlm_jax.tasks.fine_tuning import FineTuning, plan_batches, rescaled
from nlm_jax.tasks.own import Plugged
from nlm_jax.tasks.probing import Probe
from nlm_jax.tasks.sequence import Documents, Sequences, SequenceTask
from nlm_jax.training.rehearsal import rehearse
from nlm_jax.training.run_folder import RunFolder
from nlm_jax.training.step import TrainStep
from nlm_jax.training.tracking import Work

BEFORE_BERT_LR = 2e-3
MOST_RELATIONS = 3  # entailment has three; a pair with more classes is two fields of one record
MOST_LINEAR_ROWS = 20_000  # that the probe and the baselines learn from


class FineTuningJob:
    def __init__(self, config: RunConfig, begun: Begun) -> None:
        self.data = data = FineTuningData(config, begun)
        start, task = data.start, data.task
        self.start, self.task, self.train = start, task, data.train
        self.fingerprints, self.max_length = data.fingerprints, data.max_length
        self.metric_names: Sequence[str] = task.metric_names

        has_new_head = start.is_trained and not data.continues
        # Frozen vectors do not hold how two texts relate, so a probe of that would fit noise.
        is_relation = len(data.columns.text) > 1 and task.outputs <= MOST_RELATIONS
        can_probe = task.probe_tokens > 0 and not is_relation
        self.probes = has_new_head and can_probe and not data.is_plain
        self.pooling: Pooling = start.config.pooling if data.continues else "first"
        if self.probes and isinstance(task, SequenceTask) and start.config.can_pool_by_mean:
            self.pooling = "mean"
        self.new = [] if task.name in ON_TOKENS else start.lacks(task.name, ["head.hidden"])
        self.new += ["head.output"] * has_new_head
        self._sampled: tuple[Int[np.ndarray, " some"], Split] | None = None
        self._probed: Probe | None = None

    def describe(self) -> list[str]:
        probed = ["The new head starts from a linear model of the frozen encoder's vectors."]
        return (probed if self.probes else describe_new(self.new)) + self.data.describe()

    def warnings(self) -> list[str]:
        data = self.data
        return reading_checks.warnings(data.start, data.unknown, data.train, data.max_length)

    def advice(self, config: RunConfig) -> Advice:
        network, rows = self.start.config.network, len(self.train.examples)
        # A power law through the rates that suit BERT-tiny, 3e-4, and BERT-large, 2e-5.
        lr = 3e-4 * (128 / max(network.width, 32)) ** 1.3
        # A small file has few steps to make its progress in, so each step goes further. Still
        # longer steps help a few rows of many classes, but they overfit two classes.
        if self.probes and rows < SMALL_FILE:
            classes = self.task.outputs if isinstance(self.task, SequenceTask) else 1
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
        return Advice(settings, fewest_steps=fewest, epochs=(epochs, 20))

    def order(self, config: RunConfig) -> Order:
        return training_order(self, self.train.sizes, config)

    def activation_bytes(self) -> float:
        config, lengths = self.start.config.network, self.train.sizes
        layers = config.layers or 1  # word vectors have none
        return layers * block_activation_bytes(config, int(lengths.max())) * lengths.mean()

    def work(self) -> Work:
        tokens = float(self.train.sizes.mean())
        return Work(tokens, training_flops(self.start.config.network, tokens, with_logits=0))

    def set_up(self, config: RunConfig, mesh: Any) -> tuple[Any, FineTuning]:
        train, data = config.train, self.data
        assert train.steps and train.accumulate and train.metric
        self._legs = [Leg(np.arange(len(self.train.sizes)), self.order(config), train.steps)]
        self._legs += [cross_validation.leg_without(f, self.train, train) for f in data.folds]
        self._chain = order = ChainedOrder(self._legs)
        multiple, encoder = (
            row_devices(mesh) * train.accumulate,
            training_config(self.start, config),
        )
        plan = plan_batches(self.train.sizes, order, order.starts[-1], multiple, encoder)
        task = FineTuning(self.task, self.train, data.held_out, plan, train.metric, mesh)
        return self._untrained(config, task, np.ones(len(self.train.examples), bool)), task

    def _loaded(self, config: RunConfig, mesh: Any) -> Any:
        name, start = self.task.name, self.start
        head = start.config.head(name, self.task.outputs, config.model.dropout, self.pooling)
        encoder = training_config(start, config)
        return start.classifier(name, encoder, head, mesh, self.new, config.train.seed)

    def _untrained(
        self, config: RunConfig, task: FineTuning, examples: Bool[np.ndarray, " examples"]
    ) -> Any:
        """The model that a run on these training examples starts from."""
        model = self._loaded(config, task.mesh)
        if self.probes and not isinstance(task.mesh, AbstractMesh):
            rows, _ = self._sample(config)
            return self._probe(config, model, task.mesh).started(model, examples[rows])
        return task.in_training_units(model) if self.data.continues else model

    def _sample(self, config: RunConfig) -> tuple[Int[np.ndarray, " some"], Split]:
        """The training examples that linear models learn from. A brief run reads fewer."""
        if self._sampled is None:
            examples, train = self.train.examples, config.train
            seen = max(SMALL_FILE, (train.steps or 0) * (train.batch_size or 0))
            affordable = self.task.probe_tokens * len(examples) // int(self.train.sizes.sum())
            shuffled = np.random.RandomState(0).permutation(len(examples))
            rows = np.sort(shuffled[: max(1, min(seen, affordable, MOST_LINEAR_ROWS))])
            is_whole = len(rows) == len(examples)
            split = self.train if is_whole else self.data.split([examples[row] for row in rows])
            self._sampled = rows, split
        return self._sampled

    def _probe(self, config: RunConfig, frozen: Any, mesh: Mesh) -> Probe:
        if self._probed is None:
            with console.stderr.status("Reading the texts with the frozen encoder"):
                self._probed = self._sample(config)[1].probe(frozen, mesh)
        return self._probed

    def calibrated(
        self, config: RunConfig, task: FineTuning, run: RunFolder, model: Any, step: TrainStep
    ) -> tuple[Any, dict[str, float]]:
        """The trained model with its calibration folded in, and any cross-validated metrics."""
        data, metrics = self.data, {}
        if data.folds:
            parts = cross_validation.resumably(
                run, len(data.folds), lambda n: self._fold_outputs(n, config, task, step)
            )
            split, outputs = data.all_folds, data.all_folds.joined(parts)
            self._cross_validated = outputs if data.is_plain else split.cross_calibrated(outputs)
            metrics = split.metrics(self._cross_validated)
        if data.is_plain or not (data.folds or data.held_out.examples):
            return model, metrics
        if not data.folds:
            split = data.held_out
            outputs = split.outputs(task.in_label_units(model), task.mesh)
        return rescaled(model, *split.calibration(outputs)), metrics

    def _fold_outputs(
        self, number: int, config: RunConfig, task: FineTuning, step: TrainStep
    ) -> np.ndarray:
        leg, first = self._legs[1 + number], self._chain.starts[1 + number]
        console.say(f"Cross-validating: fold {number + 1} of {len(self.data.folds)}")
        start = split_parameters(self._untrained(config, task, ~self.data.folds[number]))[1]
        at = cross_validation.schedule_steps(leg, self._legs[0].steps).tolist()
        batches = ((own, task.batch(first + n)[0]) for n, own in enumerate(at))
        with console.stderr.status(f"Training for {leg.steps:,} steps without it"):
            model = rehearse(step, start, batches, task.mesh)
        outputs = self.data.fold(number).outputs(task.in_label_units(model), task.mesh)
        if not np.isfinite(outputs).all():
            raise Diverged(
                f"The loss is not finite in fold {number + 1}.\n"
                "Start again in a new --out with a lower optim.lr."
            )
        return outputs

    def save(self, path: Path, model: Any, task: FineTuning) -> None:
        columns = self.data.columns
        details: dict[str, Any] = {
            "task": self.task.name,
            "text": columns.text,
            "label": columns.label,
        }
        details |= {"max_length": self.max_length} | self.data.of_labels
        if isinstance(self.train, Documents):
            details["windows"] = True
        if isinstance(self.task, Plugged):
            details["own_task"] = type(self.task.own).__name__
        labels, several = self.task.labels, self.task.multi_label
        self.start.save(path, task.in_label_units(model), details, labels, several)

    def score(self, config: RunConfig, saved: Any, mesh: Mesh, examples: int) -> Findings:
        data = self.data
        if data.held_out.examples:
            scored, outputs = data.held_out, data.held_out.outputs(saved, mesh)
            # An evaluation file gets the very figures that `nlm eval` gives for it.
            if not (data.is_plain or config.data.eval or data.folds):
                outputs = scored.cross_calibrated(outputs)
        elif data.folds:
            scored, outputs = data.all_folds, self._cross_validated
        else:
            return Findings({}, {})
        has_baselines = isinstance(scored, Sequences) and not data.is_plain
        baselines = self._baselines(config, scored, mesh) if has_baselines else {}
        return verdict.findings(config, data, scored, outputs, baselines)

    def _baselines(self, config: RunConfig, scored: Any, mesh: Mesh) -> dict[str, Any]:
        data, (rows, train) = self.data, self._sample(config)
        assert isinstance(train, Sequences)
        trials = [Trial(np.ones(len(rows), bool), np.ones(len(scored.examples), bool))]
        if not data.held_out.examples:
            fold_of = np.repeat(range(len(data.folds)), [fold.sum() for fold in data.folds])
            trials = [Trial(~fold[rows], fold_of == n) for n, fold in enumerate(data.folds)]
        frozen = None
        if self.start.is_trained:
            model = self._loaded(config, mesh)
            frozen = self._probe(config, model, mesh).features, scored.features(model, mesh)
        with console.stderr.status("Fitting the baselines"):
            return linear_baselines(train, scored, trials, frozen)
