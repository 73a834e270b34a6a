"""Fine-tuning an encoder: to classify, score, choose, tag or answer."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from nlm_jax.api.jobs.job import (
    NOTHING_HELD_OUT,
    Advice,
    Findings,
    announced,
    describe_new,
    order_for,
    training_config,
)
from nlm_jax.api.jobs.start import open_start
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.data.examples import Example
from nlm_jax.data.order import Order
from nlm_jax.data.readers import OF_LABELS, READERS
from nlm_jax.data.split import seen_in_both, stratified_split
from nlm_jax.errors import excerpt
from nlm_jax.hub.blueprint import ON_TOKENS
from nlm_jax.models.cost import block_activation_bytes, training_flops
from nlm_jax.sharding import row_devices
from nlm_jax.tasks import encoder_task
from nlm_jax.tasks.encoder_task import check_kind_of_labels
from nlm_jax.tasks.fine_tuning import FineTuning, plan_batches
from nlm_jax.tasks.own import Plugged
from nlm_jax.training.tracking import Work

BEFORE_BERT_LR = 2e-3


class FineTuningJob:
    def __init__(self, config: RunConfig, kept_tokenizer: Path) -> None:
        """The data is checked first, since a model may take minutes to download."""
        read, data = READERS[config.task], config.data
        if own := config.code.task:  # which reads each label's text for itself
            data = dataclasses.replace(data, label_separator="none")
        dataset = announced(read(data.train or "", data, None))
        self.fingerprints = {"data.train": dataset.fingerprint(), "data.eval": None}
        kind: Any = Plugged(own) if own else encoder_task(config.task, dataset.multi_label)
        train, held_out, other = dataset.examples, list[Example](), dataset
        if data.eval is not None:
            other = announced(read(data.eval, data, dataset.columns))
            held_out, self.fingerprints["data.eval"] = other.examples, other.fingerprint()
        elif data.eval_share:
            strata = kind.strata(train)
            train, held_out = stratified_split(train, strata, data.eval_share, kind.kept_together)
        # A label of several is not held out by itself, so the head knows the whole file's.
        known = dataset.examples if kind.multi_label else train
        task = kind.from_examples(dataset.source, known, config.train)
        check_kind_of_labels(other, task)
        task.check(held_out)

        texts = (text for example in train for text in example.texts)
        self.start = start = open_start(config, "encoder", texts, "both", kept_tokenizer)
        self.fingerprints["model.name"] = start.fingerprint()
        trained = start.details.get("own_task", start.config.task), start.config.multi_label
        is_same = trained == (config.code.names()["task"] or task.name, task.multi_label)
        continued = is_same and task.continuing(start.config.labels)
        self.task = task = continued or task
        self.new = [] if task.name in ON_TOKENS else start.lacks(task.name, ["head.hidden"])
        if start.is_trained and not continued:
            self.new.append("head.output")
        self.continues = bool(continued)

        self.metric_names: Sequence[str] = task.metric_names
        self.columns = dataset.columns
        self.of_labels = {key: v for key in OF_LABELS if (v := getattr(data, key))}
        positions = start.config.network.max_positions
        self.max_length = data.max_length or min(positions, task.usual_length or positions)
        self.train, self.held_out = (
            task.split(examples, start, self.max_length, config) for examples in (train, held_out)
        )

    def describe(self) -> list[str]:
        """What is new in the model, and each split's labels and truncation."""
        lines = describe_new(self.new)
        for name, split in (("Training", self.train), ("Evaluation", self.held_out)):
            if split.examples:
                cut, windows = split.truncated, len(split.sizes)
                covered = f"; long texts make {windows:,} windows in all" * (windows > len(cut))
                lines += [
                    f"{name} on {len(cut):,} examples: {split.describe()}",
                    f"  {cut.mean():.1%} truncated ({cut.sum():,}) at {self.max_length} tokens"
                    + covered,
                ]
        if (unknown := self._unknown_share()) >= 0.01:
            lines.append(f"About {unknown:.0%} of the training tokens are not in the vocabulary.")
        if not self.held_out.examples:
            return [*lines, NOTHING_HELD_OUT]
        both = seen_in_both(self.train.examples, self.held_out.examples)
        lines.append(
            f"Texts in both splits: {len(both):,}" + (", which flatter the score" * bool(both))
        )
        return lines + [f"  {e.place}: {excerpt(' | '.join(e.texts))}" for e in both[:5]]

    def _unknown_share(self) -> float:
        tokenizer, examples = self.start.tokenizer, self.train.examples
        sample = (text for e in examples[:: 1 + len(examples) // 500] for text in e.texts)
        ids = [token for own in tokenizer.encode_bare(sample) for token in own]
        return sum(token == tokenizer.unknown_id for token in ids) / max(len(ids), 1)

    def advice(self, config: RunConfig) -> Advice:
        # A power law through the rates that suit BERT-tiny, 3e-4, and BERT-large, 2e-5.
        lr = 3e-4 * (128 / max(self.start.config.network.width, 32)) ** 1.3
        if not isinstance(self.start.config.network, TransformerConfig):
            lr = BEFORE_BERT_LR
        settings = {
            "train.batch_size": 32 if len(self.train.examples) >= 2000 else 16,
            "optim.lr": lr,
            "optim.beta2": 0.999,
        }
        # Three epochs of a small file are too few steps for a new head to settle.
        return Advice(settings, fewest_steps=150, epochs=(3, 20))

    def order(self, config: RunConfig) -> Order:
        return order_for(self.train.sizes, config.train)

    def activation_bytes(self) -> float:
        config, lengths = self.start.config.network, self.train.sizes
        layers = config.layers or 1  # word vectors have none
        return layers * block_activation_bytes(config, int(lengths.max())) * lengths.mean()

    def work(self) -> Work:
        tokens = float(self.train.sizes.mean())
        return Work(tokens, training_flops(self.start.config.network, tokens, with_logits=0))

    def set_up(self, config: RunConfig, mesh: Any) -> tuple[Any, FineTuning]:
        train, encoder = config.train, training_config(self.start, config)
        assert train.steps and train.accumulate and train.metric
        multiple = row_devices(mesh) * train.accumulate
        plan = plan_batches(self.train.sizes, self.order(config), train.steps, multiple, encoder)
        task = FineTuning(self.task, self.train, self.held_out, plan, train.metric, mesh)

        head = self.start.config.head(self.task.name, self.task.outputs, config.model.dropout)
        model = self.start.classifier(self.task.name, encoder, head, mesh, self.new, train.seed)
        return (task.in_training_units(model) if self.continues else model), task

    def save(self, path: Path, model: Any, task: FineTuning) -> None:
        details = {
            "task": self.task.name,
            "text": self.columns.text,
            "label": self.columns.label,
            "max_length": self.max_length,
        } | self.of_labels
        if isinstance(self.task, Plugged):
            details["own_task"] = type(self.task.own).__name__
        labels, several = self.task.labels, self.task.multi_label
        self.start.save(path, task.in_label_units(model), details, labels, several)

    def score(self, config: RunConfig, saved: Any, mesh: Mesh, examples: int) -> Findings:
        from nlm_jax.figures.mistakes import mistakes_in  # Matplotlib is slow to import

        held_out = self.held_out
        if not held_out.examples:
            return Findings({}, {})
        outputs = held_out.outputs(saved, mesh)
        return Findings(
            held_out.metrics(outputs) | {"baseline": held_out.baseline(self.train)},
            mistakes_in(held_out, outputs) | {"baseline": self.task.guess},
        )
