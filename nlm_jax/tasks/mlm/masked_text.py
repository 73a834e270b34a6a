"""BERT's two objectives: the masked language model, and next-sentence prediction."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.data.batching.batches import inference_batches
from nlm_jax.data.batching.packing import EMPTY, Placement, fill, token_places
from nlm_jax.evaluation.metrics import perplexity
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.forward import summed
from nlm_jax.runtime.sharding import row_devices
from nlm_jax.tasks.mlm.spans import ALONE, Drawn, Spans
from nlm_jax.tasks.task import LoadedModel
from nlm_jax.tokenizers.encoded import Encoded
from nlm_jax.training.interface import Batch

NEXT_SENTENCE = "next_sentence_accuracy"
SCORING_SEED = 0  # not the run's, so that every model is scored on the same masks
MASKED, REPLACED = 0.8, 0.1  # of the chosen tokens. The rest are shown as they are.

Ids = Int[np.ndarray, " tokens"]


@dataclass(frozen=True)
class Masking:
    """Which tokens BERT must guess, and what it is shown in their place."""

    share: float
    mask_id: int
    special_ids: tuple[int, ...]  # never chosen, and never put in
    vocab_size: int

    @cached_property
    def _is_ordinary(self) -> Bool[np.ndarray, " vocabulary"]:
        return ~np.isin(np.arange(self.vocab_size), (*self.special_ids, self.mask_id))

    @cached_property
    def _ordinary(self) -> Int[np.ndarray, " some"]:
        return np.flatnonzero(self._is_ordinary)

    def most(self, tokens: int, examples: int) -> int:
        """Return how many can be chosen at most, among so many tokens of so many examples."""
        return min(tokens, math.floor(self.share * tokens) + examples)

    def draw(
        self, ids: Ids, begins_word: Bool[np.ndarray, " tokens"], generator: np.random.RandomState
    ) -> tuple[Ids, Bool[np.ndarray, " tokens"]]:
        """Return the ids as they are shown, and which are chosen. A word is chosen whole."""
        ordinary = self._is_ordinary[ids]
        words = begins_word.cumsum()
        sizes = np.bincount(words, ordinary).astype(int).tolist()
        # Chance rounds it up or down, so that a short text has its share too, on average.
        left = math.floor(self.share * ordinary.sum() + generator.rand())
        picked = np.zeros(len(sizes), bool)
        for word in generator.permutation(len(sizes)).tolist():
            if not left:
                break
            if sizes[word] <= left:
                picked[word] = True
                left -= sizes[word]
        chosen = picked[words] & ordinary
        fate = generator.rand(len(ids))
        others = self._ordinary[generator.randint(len(self._ordinary), size=len(ids))]
        shown = np.where(chosen & (fate < MASKED + REPLACED), others, ids)
        return np.where(chosen & (fate < MASKED), self.mask_id, shown).astype(np.int32), chosen


class MaskedText:
    """The spans of some sources, whose masks and second texts are drawn anew for each batch."""

    def __init__(self, sources: Sequence[Spans], spec: ModelSpec, share: float) -> None:
        tokenizer = spec.tokenizer
        assert tokenizer.mask_id is not None
        self.sources = sources
        self.sizes = np.concatenate([spans.sizes for spans in sources])
        self.tokens = sum(spans.tokens for spans in sources)
        self.pairs = sum(spans.is_pair.sum() for spans in sources)
        self._spec = spec
        specials = tuple(tokenizer.special_ids)
        self.masking = Masking(share, tokenizer.mask_id, specials, tokenizer.vocab_size)

    def fill(self, placement: Placement, length: int, seed: Sequence[int] = (0,)) -> Batch:
        """Lay out a batch. Its draws depend on the seed and its examples, wherever they lie."""
        generator = np.random.RandomState(seed)
        used = placement != EMPTY
        examples = np.sort(placement[used])
        drawn = list(self._draw(examples, generator))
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
            "inputs": fill(self._spec.checked(shown), local, length) | {"masked": at},
            "targets": np.take_along_axis(true[places], at, 1),
            "weights": real.astype(np.float32),
            "orders": np.maximum(orders[local], 0),
            # So weighted, the trainer's one division gives the sum of the two objectives' means.
            "order_weights": (is_pair * real.sum() / max(is_pair.sum(), 1)).astype(np.float32),
        }

    def _draw(self, examples: np.ndarray, generator: np.random.RandomState) -> Iterator[Drawn]:
        """Draw these examples, which are in ascending order. A pair's spans are of one source."""
        for spans in self.sources:
            is_its_own = examples < len(spans.sizes)
            yield from spans.draw(examples[is_its_own].tolist(), generator)
            examples = examples[~is_its_own] - len(spans.sizes)

    def _scored(self) -> Iterator[Batch]:
        """Yield each example once, in batches where only positions that show [MASK] count."""
        for number, (placement, length) in enumerate(inference_batches(self.sizes)):
            batch = self.fill(placement, length, [SCORING_SEED, number])
            shown = np.take_along_axis(batch["inputs"]["ids"], batch["inputs"]["masked"], 1)
            yield batch | {"weights": batch["weights"] * (shown == self.masking.mask_id)}

    @cached_property
    def scored_tokens(self) -> int:
        """All the tokens, or 0 if none is masked, which may happen in a text of a few words."""
        is_masked = self.sizes.size and any(batch["weights"].any() for batch in self._scored())
        return self.tokens if is_masked else 0

    def counts(self, vocab_size: int) -> Int[np.ndarray, " vocabulary"]:
        return np.sum([spans.text.tokens.counts(vocab_size) for spans in self.sources], axis=0)

    def metrics(self, model: LoadedModel) -> dict[str, float]:
        # Empty rows are added after the draws, so that those are the same on any mesh.
        def padded(rows: np.ndarray) -> np.ndarray:
            return np.pad(rows, ((0, -len(rows) % row_devices(model.mesh)), (0, 0)))

        work = (jax.tree.map(padded, batch) for batch in self._scored())
        return _means(summed(model.module, model.mesh, _sums, work))

    def baseline(self, counts: Int[np.ndarray, " vocabulary"]) -> dict[str, float]:
        """Score the tokens' counts in training, with one added to each, and one fixed order."""
        logs = np.log((counts + 1) / (counts + 1).sum())
        sums = np.zeros(5)
        for batch in self._scored():
            targets = batch["targets"][batch["weights"] > 0]
            orders = batch["orders"][batch["order_weights"] > 0]
            hits = (targets == counts.argmax()).sum()
            sums += -logs[targets].sum(), hits, len(targets), orders.sum(), len(orders)
        sums[3] = max(sums[3], sums[4] - sums[3])
        return _means(sums)


def pre_training_loss(
    module: Any, batch: Batch, key: PRNGKeyArray | None
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Return the summed loss of both objectives, and the number of tokens to guess."""
    words, orders = module(**batch["inputs"], key=key)
    loss = (ops.cross_entropy(words, batch["targets"]) * batch["weights"]).sum()
    if orders is not None:
        loss += (ops.cross_entropy(orders, batch["orders"]) * batch["order_weights"]).sum()
    return loss, batch["weights"].sum()


def indices_of(
    chosen: Bool[np.ndarray, "rows length"], most: int
) -> tuple[Int[np.ndarray, "rows most"], Bool[np.ndarray, "rows most"]]:
    """Return where each row's chosen tokens are, and which of those indices are not padding."""
    at = np.argsort(~chosen, axis=1, kind="stable")[:, :most].astype(np.int32)
    return at, np.take_along_axis(chosen, at, 1)


def _sums(module: Any, batch: Batch) -> Float[Array, "5"]:
    """Add up the losses, the right tokens, the masks, the right orders and the pairs."""
    words, orders = module(**batch["inputs"], key=None)
    weights = batch["weights"]
    is_pair = batch["order_weights"] > 0
    return jnp.stack(
        [
            (ops.cross_entropy(words, batch["targets"]) * weights).sum(),
            ((words.argmax(-1) == batch["targets"]) * weights).sum(),
            weights.sum(),
            0 if orders is None else ((orders.argmax(-1) == batch["orders"]) & is_pair).sum(),
            is_pair.sum(),
        ]
    )


def _means(sums: Float[np.ndarray, "5"]) -> dict[str, float]:
    loss, hits, masks, right_orders, pairs = map(float, sums)
    means = {"loss": loss / masks, "perplexity": perplexity(loss / masks), "accuracy": hits / masks}
    if pairs:
        means[NEXT_SENTENCE] = right_orders / pairs
    return means
