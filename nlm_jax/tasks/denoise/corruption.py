"""T5's span corruption (Raffel et al. 2020): a sentinel stands for each span that is hidden."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from nlm_jax.data.batching.packing import EMPTY, Lengths, Placement
from nlm_jax.evaluation.metrics import perplexity
from nlm_jax.inference.forward import summed
from nlm_jax.inference.scoring import scoring_batches
from nlm_jax.models import next_token_loss
from nlm_jax.tasks.lm.windows import Windows
from nlm_jax.tasks.pair_rows import BySide, PairLayout
from nlm_jax.tasks.task import LoadedModel, Metrics
from nlm_jax.training.interface import Batch

Ids = Int[np.ndarray, " tokens"]
MEAN_SPAN = 3  # tokens
SCORING_SEED = 0  # not the run's, so that every model is scored on the same spans


@dataclass(frozen=True)
class Corruption:
    """The share of the tokens to hide, and the special tokens that frame what is left."""

    share: float
    sentinels: tuple[int, ...]
    start_id: int
    end_id: int

    def counts(self, tokens: Lengths) -> tuple[Lengths, Lengths]:
        """Return how many of so many tokens are hidden, and in how many spans."""
        hidden = np.clip(np.round(self.share * tokens), 1, tokens - 1).astype(int)
        most = np.minimum(tokens - hidden, len(self.sentinels))
        return hidden, np.clip(np.round(hidden / MEAN_SPAN), 1, most).astype(int)

    def lengths(self, tokens: Lengths) -> BySide:
        """Return the lengths of the sources and the targets that texts of these lengths give."""
        hidden, spans = self.counts(tokens)
        return np.stack([tokens - hidden, hidden], axis=-1) + spans[..., None] + 1

    def longest_text(self, max_length: int) -> int:
        """Return the most tokens whose source and target both fit, or 0 if not even two do."""
        tokens = np.arange(2, 2 * max_length + 2)
        return int(tokens[np.cumsum(self.lengths(tokens).max(1) > max_length) == 0].max(initial=0))

    def draw(self, ids: Ids, generator: np.random.RandomState) -> tuple[Ids, Ids]:
        """Return a text's source, and its target behind the start token.

        Shown and hidden spans take turns, and the lengths of each kind are a random partition. T5's
        own texts all end in a hidden span, which would be all that a short one ever had.
        """
        hidden, spans = map(int, self.counts(np.array(len(ids))))
        shown = _partition(len(ids) - hidden + 2, spans + 1, generator)
        shown[[0, -1]] -= 1  # The first and the last may be empty.
        sizes = np.stack([shown[:-1], _partition(hidden, spans, generator)], axis=1)
        *pieces, last = np.split(ids, sizes.cumsum())
        marks = np.array(self.sentinels[:spans])[:, None]
        source = [part for pair in zip(pieces[::2], marks, strict=True) for part in pair]
        target = [part for pair in zip(marks, pieces[1::2], strict=True) for part in pair]
        end = [self.end_id]
        return np.concatenate([*source, last, end]), np.concatenate([[self.start_id], *target, end])


def _partition(total: int, parts: int, generator: np.random.RandomState) -> Lengths:
    """Draw sizes of at least 1 that add up to `total`. All such sequences are equally likely."""
    cuts = np.sort(generator.permutation(total - 1)[: parts - 1]) + 1
    return np.diff(cuts, prepend=0, append=total)


class CorruptedText:
    """Windows of text, whose hidden spans are drawn anew for each batch."""

    def __init__(self, windows: Windows, corruption: Corruption) -> None:
        self.windows, self.corruption = windows, corruption
        self.lengths = corruption.lengths(windows.sizes)
        self.layout = PairLayout(self.lengths)
        self.sizes = self.layout.sizes

    def fill(self, placement: Placement, length: int, seed: Sequence[int] = (0,)) -> Batch:
        """Lay out a batch. An example's spans depend on the seed and on it, wherever it lies."""
        used = placement != EMPTY
        examples = placement[used].tolist()
        sides = [side for example in examples for side in self._draw(example, seed)]
        stored = np.array([len(side) for side in sides], int)
        starts = (stored.cumsum() - stored).reshape(-1, 2)
        local = np.where(used, used.cumsum().reshape(used.shape) - 1, EMPTY)
        ids = np.concatenate([np.empty(0, np.int32), *sides])
        return self.layout.fill(ids, starts, self.lengths[examples], local, length)

    def _draw(self, example: int, seed: Sequence[int]) -> tuple[Ids, Ids]:
        ids, _ = self.windows.read(example)
        return self.corruption.draw(ids[:-1], np.random.RandomState([*seed, example]))

    @cached_property
    def scored_tokens(self) -> int:
        return int(self.corruption.counts(self.windows.sizes)[0].sum())

    def counts(self, vocab_size: int) -> Float[np.ndarray, " vocabulary"]:
        return self.windows.counts(vocab_size)

    def metrics(self, model: LoadedModel) -> Metrics:
        """Score the hidden tokens alone. Sentinels come in order, and would flatter a model."""

        def batches() -> Iterator[Batch]:
            for place in scoring_batches(model.spec, model.module, self.sizes, model.mesh):
                batch = self.fill(*place, [SCORING_SEED])
                yield batch | {"weights": batch["weights"] * self._is_text(batch["targets"])}

        loss, weight = summed(model.module, model.mesh, next_token_loss, batches())
        return _scores(float(loss / weight))

    def baseline(self, counts: Float[np.ndarray, " vocabulary"]) -> Metrics:
        """Score guessing by each token's count in training, with one added."""
        targets = [self._draw(example, [SCORING_SEED])[1][1:] for example in range(len(self.sizes))]
        ids = np.concatenate(targets)
        logs = np.log((counts + 1) / (counts + 1).sum())
        return _scores(float(-logs[ids[self._is_text(ids)]].mean()))

    def _is_text(self, ids: np.ndarray) -> np.ndarray:
        return ~np.isin(ids, (*self.corruption.sentinels, self.corruption.end_id))


def _scores(loss: float) -> Metrics:
    return {"loss": loss, "perplexity": perplexity(loss)}
