"""What training a language model and training a translator have in common."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

from jax.sharding import Mesh

from nlm_jax import console
from nlm_jax.api.jobs.history import training_order
from nlm_jax.api.jobs.job import training_config
from nlm_jax.config.run import RunConfig
from nlm_jax.data.batches import BatchPlan
from nlm_jax.data.order import Order
from nlm_jax.data.packing import Shape
from nlm_jax.data.token_cache import TokenFile
from nlm_jax.decoding.generate import Strategy
from nlm_jax.hub.blueprint import Blueprint
from nlm_jax.models.cost import block_activation_bytes
from nlm_jax.parameters import count_parameters
from nlm_jax.sharding import row_devices
from nlm_jax.tasks.next_token import NextToken, Sequences
from nlm_jax.training.tracking import Work

FINE_TUNING_LENGTH = 256


class GenerativeJob(ABC):
    train: Sequences
    fingerprints: dict[str, str | None]

    def __init__(self, config: RunConfig, start: Blueprint) -> None:
        self.start, positions = start, start.config.network.max_positions
        usual = start.details.get("max_length", min(positions, FINE_TUNING_LENGTH))
        self.max_length: int = config.data.max_length or (usual if start.is_trained else positions)
        start.check_length(self.max_length)
        start.check_id(start.tokenizer.vocab_size - 1)
        if start.end_ids[:1] and start.end_ids[0] not in start.stop_ids:  # which training teaches
            start.generation["eos_token_id"] = [start.end_ids[0], *start.stop_ids]
        Strategy.of(config.decode, [], 0, start.constraints)  # refused now, and not after training

    @abstractmethod
    def evaluate(self, config: RunConfig, mesh: Mesh, model: Any) -> dict[str, float]:
        """The metrics during training. Empty if nothing is held out."""

    def warn_of_unknowns(self, tokens: TokenFile) -> None:
        tokenizer = self.start.tokenizer
        if tokenizer.unknown_id is None or tokenizer.unknown_id in self.start.end_ids:
            return
        counts = tokens.counts(tokenizer.vocab_size)
        if unknown := counts[tokenizer.unknown_id]:
            console.warn(
                f"{unknown:,.0f} tokens ({unknown / counts.sum():.2%}) are not in the vocabulary. "
                "The model can neither tell them apart nor write them."
            )

    def order(self, config: RunConfig) -> Order:
        return training_order(self, self.train.sizes, config)

    def activation_bytes(self) -> float:
        config, sizes = self.start.config.network, self.train.sizes
        blocks = config.layers * (2.5 if self.start.config.family == "encoder-decoder" else 1)
        for_a_token = blocks * block_activation_bytes(config, int(sizes.max()))
        return (for_a_token + 8 * config.vocab_size) * sizes.mean()

    def work(self) -> Work:
        return Work(self.train.mean_tokens, self.train.flops(self.start.config.network))

    def set_up(self, config: RunConfig, mesh: Any) -> tuple[Any, NextToken]:
        train, network = config.train, training_config(self.start, config)
        assert train.steps and train.accumulate and train.metric

        def flops(shape: Shape) -> float:
            return shape.rows * self.train.flops(network, shape.length)

        multiple = row_devices(mesh) * train.accumulate
        plan = BatchPlan(self.train.sizes, self.order(config), train.steps, multiple, flops)
        evaluate = partial(self.evaluate, config, mesh)
        task = NextToken(
            self.train, plan, train.label_smoothing or 0.0, train.metric, evaluate, mesh
        )
        return self.start.generator(network, mesh, train.seed), task

    def cost(self, model: Any, examples: int) -> dict[str, float]:
        flops = examples * self.work().flops
        return {"parameters": count_parameters(model), "flops": flops}
