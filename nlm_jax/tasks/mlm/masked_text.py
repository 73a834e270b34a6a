"""BERT's two objectives: the masked language model, and next-sentence prediction."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.data.batching.covering import inference_batches
from nlm_jax.data.batching.packing import EMPTY, Placement, fill, token_places
from nlm_jax.evaluation.metrics import perplexity
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.forward import summed
from nlm_jax.models import MaskedLanguageModel
from nlm_jax.runtime.sharding import row_devices
from nlm_jax.tasks.mlm.masking import Masking
from nlm_jax.tasks.mlm.spans import ALONE, JoinedSpans, Spans
from nlm_jax.tokenizers.encoded import Encoded

METRICS = ("loss", "perplexity", "accuracy")
NEXT_SENTENCE = "next_sentence_accuracy"
USUAL_LENGTH = 128  # as for nine tenths of BERT's own pre-training
SCORING_SEED = 0  # not the run's, so that every model is scored on the same masks


class MaskedText:
    def __init__(self, spans: Spans | JoinedSpans, model: ModelSpec, share: float) -> None:
        tokenizer = model.tokenizer
        assert tokenizer.mask_id is not None
        self.spans, self._model = spans, model
        specials = tuple(tokenizer.special_ids)
        self.masking = Masking(share, tokenizer.mask_id, specials, tokenizer.vocab_size)

    def fill(self, placement: Placement, length: int, seed: list[int]) -> dict[str, Any]:
        """A batch. Its draws depend on the seed and its examples, but not on where they lie."""
        generator, used = np.random.RandomState(seed), placement != EMPTY
        examples = np.sort(placement[used])
        drawn = list(self.spans.draw(examples.tolist(), generator))
        masked = [self.masking.draw(one.ids, one.begins_word, generator) for one in drawn]
        shown = Encoded.of(
            [ids for ids, _ in masked], [one.types for one in drawn], [False] * len(drawn)
        )
        # A last entry, which is what EMPTY indexes, stands for the padding.
        true = np.concatenate([*(one.ids for one in drawn), [0]]).astype(np.int32)
        chosen = np.concatenate([*(some for _, some in masked), [False]])
        orders = np.array([*(one.order for one in drawn), ALONE], np.int32)

        local = np.where(used, np.searchsorted(examples, placement), EMPTY)
        places = token_places(shown, local, length)
        at, real = indices_of(chosen[places], self.masking.most(length, placement.shape[1]))
        is_pair = orders[local] != ALONE
        return {
            "inputs": fill(self._model.checked(shown), local, length) | {"masked": at},
            "targets": np.take_along_axis(true[places], at, 1),
            "weights": real.astype(np.float32),
            "orders": np.maximum(orders[local], 0),
            # So weighted, the trainer's one division gives the sum of the two objectives' means.
            "order_weights": (is_pair * real.sum() / max(is_pair.sum(), 1)).astype(np.float32),
        }

    def _scored(self) -> Iterator[dict[str, Any]]:
        """Batches that hold each example once. Only positions that show [MASK] have weight."""
        for number, (placement, length) in enumerate(inference_batches(self.spans.sizes)):
            batch = self.fill(placement, length, [SCORING_SEED, number])
            shown = np.take_along_axis(batch["inputs"]["ids"], batch["inputs"]["masked"], 1)
            yield batch | {"weights": batch["weights"] * (shown == self.masking.mask_id)}

    @cached_property
    def can_be_scored(self) -> bool:
        """A text of a few words may draw no mask."""
        return bool(self.spans.sizes.size) and any(b["weights"].any() for b in self._scored())

    def metrics(self, model: MaskedLanguageModel, mesh: Mesh) -> dict[str, float]:
        work = (_with_rows(batch, row_devices(mesh)) for batch in self._scored())
        return self._means(summed(model, mesh, _sums, work))

    def baseline(self, counts: Int[np.ndarray, " vocabulary"]) -> dict[str, float]:
        """The same for the tokens' frequencies in training, with one added, and a fixed order."""
        logs, sums = np.log((counts + 1) / (counts + 1).sum()), np.zeros(5)
        for batch in self._scored():
            targets = batch["targets"][batch["weights"] > 0]
            orders = batch["orders"][batch["order_weights"] > 0]
            hits = (targets == counts.argmax()).sum()
            sums += -logs[targets].sum(), hits, len(targets), orders.sum(), len(orders)
        sums[3] = max(sums[3], sums[4] - sums[3])
        return self._means(sums)

    def _means(self, sums: Any) -> dict[str, float]:
        loss, hits, masks, right_orders, pairs = map(float, sums)
        found = (
            {"loss": loss / masks}
            | {"perplexity": perplexity(loss / masks)}
            | {"accuracy": hits / masks}
        )
        return found | ({NEXT_SENTENCE: right_orders / pairs} if pairs else {})


def pre_training_loss(
    model: MaskedLanguageModel, batch: dict, key: PRNGKeyArray | None
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    words, orders = model(**batch["inputs"], key=key)
    loss = (ops.cross_entropy(words, batch["targets"]) * batch["weights"]).sum()
    if orders is not None:
        loss += (ops.cross_entropy(orders, batch["orders"]) * batch["order_weights"]).sum()
    return loss, batch["weights"].sum()


def indices_of(
    chosen: Bool[np.ndarray, "rows length"], most: int
) -> tuple[Int[np.ndarray, "rows most"], Bool[np.ndarray, "rows most"]]:
    """Where each row's chosen tokens are, and which of those indices are not just filling."""
    at = np.argsort(~chosen, axis=1, kind="stable")[:, :most].astype(np.int32)
    return at, np.take_along_axis(chosen, at, 1)


def _with_rows(batch: dict, multiple: int) -> dict:
    """Empty rows are added after the draws, so that those are the same on any mesh."""
    return jax.tree.map(lambda a: np.pad(a, ((0, -len(a) % multiple), (0, 0))), batch)


def _sums(model: MaskedLanguageModel, batch: dict) -> Float[Array, "5"]:
    words, orders = model(**batch["inputs"])
    weights, is_pair = batch["weights"], batch["order_weights"] > 0
    return jnp.stack(
        [
            (ops.cross_entropy(words, batch["targets"]) * weights).sum(),
            ((words.argmax(-1) == batch["targets"]) * weights).sum(),
            weights.sum(),
            0 if orders is None else ((orders.argmax(-1) == batch["orders"]) & is_pair).sum(),
            is_pair.sum(),
        ]
    )
