"""Classifying and scoring texts with an encoder."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jax.sharding import Mesh

from nlm_jax.api.jobs.job import NOTHING_HELD_OUT, Advice, Findings, announced, training_config
from nlm_jax.api.jobs.start import open_start
from nlm_jax.config.run import RunConfig
from nlm_jax.data.examples import LABEL_KINDS, Example, read_dataset
from nlm_jax.data.order import Order
from nlm_jax.data.split import seen_in_both, stratified_split
from nlm_jax.errors import excerpt
from nlm_jax.models import SequenceClassifier
from nlm_jax.models.cost import block_activation_bytes
from nlm_jax.tasks import TASKS
from nlm_jax.tasks.fine_tuning import FineTuning, Split, plan_batches
from nlm_jax.tasks.inference import outputs_for


class SequenceJob:
    def __init__(self, config: RunConfig, kept_tokenizer: Path) -> None:
        """The data is checked first, since a model may take minutes to download."""
        kind, data = LABEL_KINDS[config.task], config.data
        dataset = announced(read_dataset(data.train or "", data, kind))
        self.fingerprints = {"data.train": dataset.fingerprint(), "data.eval": None}
        train, held_out = dataset.examples, list[Example]()
        if data.eval is not None:
            other = announced(read_dataset(data.eval, data, kind, dataset.columns))
            held_out, self.fingerprints["data.eval"] = other.examples, other.fingerprint()
        elif data.eval_share:
            strata = TASKS[config.task].strata(train)
            train, held_out = stratified_split(train, strata, data.eval_share)
        task = TASKS[config.task].from_examples(dataset.source, train, config.train)
        task.targets(held_out)  # refuses a label that training lacks, before the model is fetched

        texts = (text for example in train for text in example.texts)
        self.start = start = open_start(config, "encoder", texts, "both", kept_tokenizer)
        self.fingerprints["model.name"] = start.fingerprint()
        continued = task.continuing(start.config.labels if start.config.task == task.name else ())
        self.task, self.keeps_output_layer = continued or task, bool(continued)
        self.metric_names: Sequence[str] = self.task.metric_names
        self.columns = dataset.columns
        self.max_length = data.max_length or start.config.transformer.max_positions
        self.train, self.held_out = self._split(train), self._split(held_out)

    def _split(self, examples: list[Example]) -> Split:
        encoded = self.start.encode([example.texts for example in examples], self.max_length)
        return Split(examples, encoded, self.task.targets(examples))

    def describe(self) -> list[str]:
        """What is new in the model, and each split's class counts and truncation."""
        new = " and ".join(self.start.new_head_layers(self.keeps_output_layer))
        lines = [f"New, with random weights: the head's {new} layer."] * bool(new)
        for name, split in (("Training", self.train), ("Evaluation", self.held_out)):
            if split.examples:
                cut = split.encoded.truncated
                lines += [
                    f"{name} on {len(cut):,} examples: {self.task.describe(split.targets)}",
                    f"  {cut.mean():.1%} truncated ({cut.sum():,}) at {self.max_length} tokens",
                ]
        if not self.held_out.examples:
            return [*lines, NOTHING_HELD_OUT]
        both = seen_in_both(self.train.examples, self.held_out.examples)
        lines.append(
            f"Texts in both splits: {len(both):,}" + (", which flatter the score" * bool(both))
        )
        return lines + [f"  {e.place}: {excerpt(' | '.join(e.texts))}" for e in both[:5]]

    def advice(self, config: RunConfig) -> Advice:
        # A power law through the rates that suit BERT-tiny, 3e-4, and BERT-large, 2e-5.
        lr = 3e-4 * (128 / max(self.start.config.transformer.width, 32)) ** 1.3
        settings = {
            "train.batch_size": 32 if len(self.train.examples) >= 2000 else 16,
            "optim.lr": lr,
            "optim.beta2": 0.999,
        }
        # Three epochs of a small file are too few steps for a new head to settle.
        return Advice(settings, fewest_steps=150, epochs=(3, 20))

    def order(self, config: RunConfig) -> Order:
        return Order(len(self.train.examples), config.train.batch_size or 0, config.train.seed)

    def activation_bytes(self) -> float:
        config, lengths = self.start.config.transformer, self.train.encoded.lengths
        return config.layers * block_activation_bytes(config, int(lengths.max())) * lengths.mean()

    def set_up(self, config: RunConfig, mesh: Mesh) -> tuple[SequenceClassifier, FineTuning]:
        train, encoder = config.train, training_config(self.start, config)
        assert train.steps and train.accumulate and train.metric
        multiple = mesh.size * train.accumulate
        plan = plan_batches(self.train.encoded, self.order(config), train.steps, multiple, encoder)
        task = FineTuning(self.task, self.train, self.held_out, plan, train.metric, mesh)

        new = self.start.new_head_layers(self.keeps_output_layer)
        head = self.start.config.head(len(self.task.labels), config.model.dropout)
        model = self.start.classifier(encoder, head, new, train.seed)
        return (task.in_training_units(model) if self.keeps_output_layer else model), task

    def save(self, path: Path, model: SequenceClassifier, task: FineTuning) -> None:
        details = {
            "task": self.task.name,
            "text": self.columns.text,
            "label": self.columns.label,
            "max_length": self.max_length,
        }
        self.start.save(path, task.in_label_units(model), details, self.task.labels)

    def score(
        self, config: RunConfig, saved: SequenceClassifier, mesh: Mesh, examples: int
    ) -> Findings:
        from nlm_jax.figures.mistakes import sequence_details  # Matplotlib is slow to import

        task, held_out = self.task, self.held_out
        if not held_out.examples:
            return Findings({}, {})
        outputs = outputs_for(saved, held_out.encoded, mesh)
        constant = np.broadcast_to(task.baseline(self.train.targets), outputs.shape)
        results = task.metrics(outputs, held_out.targets)
        baseline = task.metrics(constant, held_out.targets)
        return Findings(
            {**results, "baseline": baseline}, sequence_details(task, held_out, outputs)
        )
