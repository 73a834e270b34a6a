"""Several sources in one run: their weights, their order, and the held-out loss of each."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nlm_jax.config.run import RunConfig
from nlm_jax.config.stored import ResumeState
from nlm_jax.data.batching.order import MixedOrder, Shares
from nlm_jax.data.batching.packing import Lengths
from nlm_jax.errors import NlmError, listing
from nlm_jax.evaluation.metrics import perplexity
from nlm_jax.tasks.corpora import Corpora, Part
from nlm_jax.tasks.history import later_seed


class Mixture:
    """A run with one source has a mixture too, which then adds nothing to it."""

    def __init__(
        self, corpora: Corpora, sizes: Sequence[Lengths], config: RunConfig, resume: ResumeState
    ) -> None:
        self._sources = [part.corpus.source for part in corpora.trained_on]
        self.names = _names(corpora.trained_on)
        self._held_out = _names(corpora.held_out)
        self._sizes = sizes
        self._has_own_eval = config.data.eval is not None
        self.is_mixed = len(sizes) > 1
        self.shares = self._shares(config.data.weights)
        earlier = []
        # A run with other sources is refused later, by name.
        if resume.stored and np.size(resume.stored["data"]["train"]) == len(sizes):
            earlier = resume.stored.get("earlier_weights", [])
        starts = [0, *(until for until, _ in earlier)]
        shares = [*(self._shares(weights) for _, weights in earlier), self.shares]
        self._stages = list(zip(starts, shares, strict=True))

    def _shares(self, weights: Any) -> Shares:
        if weights is None:
            weights = [some.sum() for some in self._sizes]
        elif isinstance(weights, dict):
            spellings = zip(self._sources, self.names, strict=True)
            found = [weights.keys() & {s, Path(s).name, name} for s, name in spellings]
            if {*map(len, found)} != {1} or len(weights) != len(found):
                raise NlmError(
                    f"data.weights names {listing(weights)}, but the sources are "
                    f"{listing(self.names)}.\nName each once, or give a list in their order."
                )
            weights = [weights[key] for (key,) in found]
        if len(weights) != len(self._sizes) or not sum(weights):
            raise NlmError(
                f"data.weights is {list(weights)}, for {len(self._sizes)} source(s).\n"
                "Give one weight for each --data, of which at least one is above 0."
            )
        return np.array(weights, float) / sum(weights)

    @property
    def mean_size(self) -> float:
        """The mean size of the examples, as they are drawn."""
        return self._mean_size(self.shares)

    def _mean_size(self, shares: Shares) -> float:
        means = np.array([some.mean() for some in self._sizes])
        return float(1 / (shares / means).sum() if self.is_mixed else means[0])

    def order(self, config: RunConfig, earlier_runs: int) -> MixedOrder:
        train = config.train
        usual = self._mean_size(self._stages[0][1])
        size = train.batch_size or max(1, round((train.batch_tokens or 0) / usual))
        return MixedOrder(self._sizes, self._stages, size, later_seed(train.seed, earlier_runs))

    def describe(self) -> list[str]:
        if not self.is_mixed:
            return []
        each = zip(self.names, self.shares, self._sizes, strict=True)
        return [
            f"  {name}: {share:.1%} of each batch, from {s.sum():,} tokens"
            for name, share, s in each
        ]

    def combined(
        self, scores: Sequence[dict[str, float]], tokens: Sequence[int]
    ) -> dict[str, float]:
        """Average over the held-out sources, and add each one's loss. One may have no scores."""
        has_scores = np.array([bool(some) for some in scores])
        if len(scores) == 1 or not has_scores.any():
            return scores[0]
        by_tokens = self._has_own_eval or not self.shares[has_scores].any()
        weights = np.array(tokens) if by_tokens else self.shares
        means = {}
        for name in dict.fromkeys(name for some in scores for name in some):
            values, of = zip(
                *((s[name], w) for s, w in zip(scores, weights, strict=True) if name in s),
                strict=True,
            )
            means[name] = float(np.average(values, weights=of if any(of) else None))
        each = {f"loss/{n}": s["loss"] for n, s in zip(self._held_out, scores, strict=True) if s}
        return means | {"perplexity": perplexity(means["loss"])} | each

    def token_counts(self, counts: Sequence[np.ndarray]) -> np.ndarray:
        """Return how often each token would occur in an epoch's worth of the mixture."""
        totals = np.sum(counts, axis=1)
        return (self.shares / totals * totals.sum()) @ np.array(counts)

    def results(self, order: Any, examples: int) -> dict[str, float]:
        """Count the tokens that each source has given, and the epochs that they amount to."""
        if not self.is_mixed:
            return {}
        each = list(zip(self.names, order.tokens_in(examples), self._sizes, strict=True))
        tokens = {f"tokens/{name}": count for name, count, _ in each}
        return tokens | {f"epochs/{name}": count / int(sizes.sum()) for name, count, sizes in each}


def _names(parts: Sequence[Part]) -> list[str]:
    """Name the sources as briefly as keeps them apart."""
    sources = [part.corpus.source for part in parts]
    if len(set(sources)) < len(sources):
        raise NlmError(f"A source is given twice: {listing(sources)}.\nRaise its weight instead.")
    paths = list(map(Path, sources))
    tries = (
        [path.stem for path in paths],
        [path.name for path in paths],
        ["/".join(path.parts[-2:]) for path in paths],
    )
    return next((names for names in tries if len({*names} - {"*"}) == len(names)), sources)
