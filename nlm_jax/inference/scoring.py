"""The log-probability that a model gives to each of many continuations."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from nlm_jax import ops
from nlm_jax.data.batching.packing import EMPTY, Placement, lay_out
from nlm_jax.decoding.generate import Tokens
from nlm_jax.inference.forward import batches, results
from nlm_jax.models import Seq2Seq

TOKENS_AT_ONCE = 256  # of a row, whose logits are held together


class Scored(NamedTuple):
    context: Tokens  # at least one, which the decoder reads first
    continuation: Tokens
    source: Tokens | None = None  # of an encoder-decoder


def log_probabilities(
    model: Any, examples: Sequence[Scored], mesh: Mesh
) -> Float[np.ndarray, " examples"]:
    """log p(continuation | context) = sum_t log p(x_t | x_<t), in nats."""
    sums = np.zeros(len(examples))
    chosen = np.flatnonzero([len(example.continuation) for example in examples])
    if not len(chosen):
        return sums
    examples = [examples[index] for index in chosen.tolist()]
    whole = [context + continuation for context, continuation, _ in examples]
    columns: dict[str, list[Any]] = {
        "ids": [ids[:-1] for ids in whole],
        "targets": [ids[1:] for ids in whole],
        "counted": [[0] * (len(e.context) - 1) + [1] * len(e.continuation) for e in examples],
        **({"source_ids": [e.source for e in examples]} if examples[0].source else {}),
    }
    sides = {name: _end_to_end(rows) for name, rows in columns.items()}
    sizes = np.max([lengths for _, _, lengths in sides.values()], axis=0)

    def work() -> Iterator[tuple[Any, dict]]:
        for placement, length in batches(model, sizes, mesh):
            rows = {name: lay_out(*side, placement, length) for name, side in sides.items()}
            inputs = dict(zip(("ids", "segments"), rows["ids"], strict=True))
            inputs |= zip(
                ("source_ids", "source_segments"), rows.get("source_ids", ()), strict=False
            )
            owners = _owners(placement, inputs["segments"] * rows["counted"][0])
            yield owners, {"inputs": inputs, "targets": rows["targets"][0]}

    for owners, losses in results(model, mesh, _token_losses, work()):
        np.subtract.at(sums, chosen[owners[owners != EMPTY]], losses[owners != EMPTY])
    return sums


def _end_to_end(rows: Sequence[Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    lengths = np.array([len(row) for row in rows])
    return np.concatenate(rows), lengths.cumsum() - lengths, lengths


def _owners(placement: Placement, segments: np.ndarray) -> np.ndarray:
    return np.where(segments > 0, np.take_along_axis(placement, segments - 1, 1), EMPTY)


def _token_losses(model: Any, batch: dict) -> Float[Array, "rows length"]:
    def at_one_place(column: tuple[Array, Array]) -> Array:
        x, targets = column
        is_rnn = isinstance(model, Seq2Seq)
        logits = model.embeddings.logits(x) if is_rnn else model.logits(x, model.embeddings)
        return ops.cross_entropy(logits, targets)

    columns = model.vectors(**batch["inputs"]).swapaxes(0, 1), batch["targets"].T
    return jax.lax.map(at_one_place, columns, batch_size=TOKENS_AT_ONCE).T
