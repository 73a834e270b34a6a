"""What training a language model and training a translator have in common."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int, PRNGKeyArray

from nlm_jax import console, hub
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.data.batching.packing import Placement, Shape
from nlm_jax.data.batching.token_cache import TokenFile
from nlm_jax.decoding.generate import Strategy
from nlm_jax.decoding.uncached import check_causal
from nlm_jax.hub import ModelSpec
from nlm_jax.parameters import count_parameters
from nlm_jax.runtime.sharding import AnyMesh
from nlm_jax.tasks.base.job import PackedJob, for_the_layout
from nlm_jax.tasks.base.task import COMMON_SETTINGS, Sketch
from nlm_jax.tasks.generative.next_token import Sequences, summed_loss
from nlm_jax.training.tracking import Work

FINE_TUNING_LENGTH = 256
NEXT_TOKEN_SETTINGS = (*COMMON_SETTINGS, "train.batch_tokens", "train.label_smoothing")


class GenerativeJob(PackedJob):
    train: Sequences

    def __init__(self, config: RunConfig, start: ModelSpec) -> None:
        self.start, positions = start, start.config.network.max_positions
        usual = start.details.get("max_length", min(positions, FINE_TUNING_LENGTH))
        self.max_length: int = config.data.max_length or (usual if start.is_trained else positions)
        start.check_length(self.max_length)
        check_causal(start.config.network)
        if start.end_ids[:1] and start.end_ids[0] not in start.stop_ids:  # which training teaches
            self.start = start = start.with_stop_ids([start.end_ids[0], *start.stop_ids])
        Strategy.of(config.decode, [], 0, start.constraints)  # refused now, and not after training

    def warn_of_unknowns(self, files: Sequence[TokenFile]) -> None:
        tokenizer = self.start.tokenizer
        if tokenizer.unknown_id is None or tokenizer.unknown_id in self.start.end_ids:
            return
        size = max(tokenizer.vocab_size, self.start.config.network.vocab_size)
        counts = np.sum([file.counts(size) for file in files], axis=0)
        if unknown := counts[tokenizer.unknown_id]:
            console.warn(
                f"{unknown:,.0f} tokens ({unknown / counts.sum():.2%}) are not in the vocabulary. "
                "The model can neither tell them apart nor write them."
            )

    def work(self) -> Work:
        return Work(self.train.mean_tokens, self.train.flops(self.start.config.network))

    def step_flops(self, shape: Shape) -> float:
        return shape.rows * self.train.flops(self.network, shape.length)

    def initial_model(self) -> Any:
        return hub.build_generator(self.start, self.network, self.mesh, self.config.train.seed)

    def fill(self, placement: Placement, length: int) -> dict[str, Any]:
        return self.train.fill(placement, length)

    def loss(self, model: Any, batch: dict, key: PRNGKeyArray | None) -> tuple[Any, Any]:
        smoothing = self.config.train.label_smoothing or 0.0
        return summed_loss(for_the_layout(model, batch), batch, key, smoothing)

    def cost(self, model: Any, examples: int) -> dict[str, float]:
        flops = examples * self.work().flops
        return {"parameters": count_parameters(model), "flops": flops}


def next_token_sketch(
    start: ModelSpec, network: NetworkConfig, mesh: AnyMesh, ids: Int[np.ndarray, "rows length"]
) -> Sketch:
    has_source = start.config.family == "encoder-decoder"
    inputs = dict.fromkeys(
        ["ids", "segments", *["source_ids", "source_segments"] * has_source], ids
    )
    batch = {"inputs": inputs, "targets": ids}
    return Sketch(hub.build_generator(start, network, mesh), batch, loss=summed_loss)
