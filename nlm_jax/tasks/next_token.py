"""What the tasks that predict each next token share: checks, the loss, costs and printing."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from nlm_jax import console
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import DataConfig, RunConfig
from nlm_jax.data.batching.token_cache import TokenFile
from nlm_jax.data.layouts.conversations import with_requests
from nlm_jax.data.layouts.inputs import InputLayout, Texts
from nlm_jax.data.reading import Table
from nlm_jax.decoding.generate import Strategy
from nlm_jax.decoding.uncached import check_causal
from nlm_jax.errors import excerpts
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.forward import summed
from nlm_jax.inference.scoring import check_reads_no_future, scoring_batches
from nlm_jax.models import next_token_loss
from nlm_jax.models.cost import training_flops
from nlm_jax.parameters import count_parameters
from nlm_jax.tasks.batches import Rows
from nlm_jax.tasks.task import COMMON_SETTINGS, LoadedModel, Prediction
from nlm_jax.training.interface import Work

FINE_TUNING_LENGTH = 256
NEXT_TOKEN_SETTINGS = (*COMMON_SETTINGS, "train.batch_tokens", "train.label_smoothing")


class PromptRows(InputLayout):
    """A prompt may be in several fields, as an instruction and its input are."""

    def tables(self, source: str, config: DataConfig, headings: set[str]) -> Iterable[Table]:
        return map(with_requests, super().tables(source, config, headings))


def training_length(spec: ModelSpec, config: RunConfig) -> int:
    """Return the most tokens of a training example, and refuse more than the model can read."""
    usual = spec.network.max_positions
    if spec.is_trained:
        usual = spec.details.get("max_length", min(usual, FINE_TUNING_LENGTH))
    length = config.data.max_length or usual
    spec.check_length(length)
    return length


def ready_to_train(spec: ModelSpec, config: RunConfig) -> ModelSpec:
    """Refuse what would fail only after training, and have the model stop where it is taught to."""
    if config.code.module is None:
        check_causal(spec.network)
    elif spec.config.family == "decoder":
        check_reads_no_future(config.code.module, spec.network)
    if spec.end_ids and spec.end_ids[0] not in spec.stop_ids:
        spec = spec.with_stop_ids([spec.end_ids[0], *spec.stop_ids])
    Strategy.of(config.decode, [], 0, spec.constraints)
    return spec


def warn_of_unknowns(spec: ModelSpec, files: Sequence[TokenFile]) -> None:
    """Say how much of the training text the tokenizer has no token for."""
    tokenizer = spec.tokenizer
    if tokenizer.unknown_id is None or tokenizer.unknown_id in spec.end_ids:
        return
    size = max(tokenizer.vocab_size, spec.network.vocab_size)
    counts = np.sum([file.counts(size) for file in files], axis=0)
    if unknown := counts[tokenizer.unknown_id]:
        console.warn(
            f"{unknown:,.0f} tokens ({unknown / counts.sum():.2%}) are not in the vocabulary. "
            "The model can neither tell them apart nor write them."
        )


def work_of(network: NetworkConfig, tokens: float, source_tokens: float = 0) -> Work:
    """Return the work of an average example. The FLOPs of a user's module are not known."""
    if network.is_generic:
        return Work(source_tokens + tokens, None)
    return Work(source_tokens + tokens, training_flops(network, tokens, source_tokens))


def cost(module: Any, work: Work, examples: int) -> dict[str, float]:
    """Return the module's size and, where they are known, the FLOPs of its training."""
    flops = {} if work.flops is None else {"flops": examples * work.flops}
    return {"parameters": count_parameters(module), **flops}


def mean_loss(model: LoadedModel, rows: Rows) -> float:
    """Return the mean cross-entropy of a token, in nats and without smoothing."""
    places = scoring_batches(model.spec, model.module, rows.sizes, model.mesh)
    batches = (rows.fill(placement, length) for placement, length in places)
    loss, weight = summed(model.module, model.mesh, next_token_loss, batches)
    return float(loss / weight)


def format_texts(examples: Sequence[Texts], predictions: Sequence[Prediction]) -> Iterator[str]:
    """Show each new text. Where any has several lines, each gets its prompt as a heading."""
    has_headings = any("\n" in prediction["text"] for prediction in predictions)
    for texts, prediction in zip(examples, predictions, strict=True):
        heading = f"==> {excerpts(texts)}\n" if has_headings else ""
        yield heading + prediction["text"]
        if alignment := prediction.get("alignment"):
            yield _strongest_links(**alignment)


def _strongest_links(source: list[str], target: list[str], weights: list[list[float]]) -> str:
    rows = zip(target, weights, strict=True)
    return "\n".join(f"  {new:<16} {source[w.index(max(w))]} {max(w):.0%}" for new, w in rows)
