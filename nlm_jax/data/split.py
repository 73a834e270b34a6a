"""Holding rows out for evaluation. Copies and near-copies of a text stay on one side.

To find near-copies, such as a ticket and the replies that quote it, a text is taken as the set of
its runs of four characters, each weighted by how rare it is in the file. What many rows share, such
as "Re:" or a signature, so counts for little. A weighted MinHash (Moulton and Jiang 2018) proposes
a few pairs for each row, and only those are compared, so the time is linear.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float, Int
from scipy.cluster.hierarchy import DisjointSet

from nlm_jax.config.run import FOLDS
from nlm_jax.tokenizers.scripts import PUNCTUATION

SPLIT_SEED = 0  # not the run's, so that runs with different seeds are scored on the same rows
RUN = 4  # characters
BITS = 22  # of a run's hash
LONGEST = 4000  # characters that are compared, which is more than an encoder usually reads
RARE = 5  # rows. A run that is in fewer, as a ticket's number is, weighs no more for that.
HASHES = 24
FEWEST_AGREEING = 3
ALIKE = 0.8  # the cosine of two near-copies
QUOTED, QUOTING = 0.95, 0.3  # the least shares that a quotation has of its source and of its host
# Spaces and punctuation. \W would also take emoji, and the vowel signs of Hindi.
OTHER_MARKS = r"\xa1\xab\xbb\xbf\u2010-\u205e\u3001-\u3020\uff01-\uff0f\uff1a-\uff20"
BETWEEN_WORDS = rf"[\s{PUNCTUATION}{OTHER_MARKS}]+"
AT_ONCE = 10_000  # rows or pairs
SMALL_GROUP, LARGE_GROUP = 8, 200  # rows
Pairs = Int[np.ndarray, "pairs 2"]


def stratified_split(
    keys: Sequence[Hashable], strata: Sequence[Hashable], share: float
) -> Bool[np.ndarray, " rows"]:
    """Choose the rows to hold out: `share` of each stratum, at least one row, and never all.

    Rows with equal `keys` are copies.
    """
    generator = np.random.RandomState(SPLIT_SEED)  # whose stream no NumPy release will change
    held_out = np.zeros(len(keys), bool)
    left = Counter(strata)
    for members in _copies_by_stratum(keys, strata):
        wanted = max(1, round(share * sum(map(len, members))))
        for member in generator.permutation(len(members)):
            if wanted <= 0:
                break
            taken = Counter(strata[index] for index in members[member])  # copies may disagree
            if all(count < left[stratum] for stratum, count in taken.items()):
                left.subtract(taken)
                held_out[members[member]] = True
                wanted -= taken.total()
    return held_out


def stratified_folds(
    keys: Sequence[Hashable], strata: Sequence[Hashable], folds: int
) -> Int[np.ndarray, " rows"]:
    """Return each row's fold. The folds have like sizes, and like shares of each stratum."""
    generator = np.random.RandomState(SPLIT_SEED)
    fold_of = np.zeros(len(keys), int)
    sizes = np.zeros(folds, int)
    for members in _copies_by_stratum(keys, strata):
        of_stratum = np.zeros(folds, int)
        for member in generator.permutation(len(members)):
            fold_of[members[member]] = emptiest = np.lexsort((sizes, of_stratum))[0]
            of_stratum[emptiest] += len(members[member])
            sizes[emptiest] += len(members[member])
    return fold_of


def _copies_by_stratum(
    keys: Sequence[Hashable], strata: Sequence[Hashable]
) -> list[list[list[int]]]:
    copies: dict[Hashable, list[int]] = defaultdict(list)
    for index, key in enumerate(keys):
        copies[key].append(index)
    groups: dict[Hashable, list[list[int]]] = defaultdict(list)
    for indices in copies.values():
        groups[strata[indices[0]]].append(indices)
    return list(groups.values())


def grouped(
    copies: Sequence[Hashable], texts: Sequence[str] | None = None, names: Sequence[str] = ()
) -> list[int]:
    """Number each row's group by the first row in it.

    Rows with equal `copies` share a group, and so do those with equal `names` or similar `texts`.
    """
    groups = DisjointSet(range(len(copies)))
    for keys in (copies, names):
        firsts: dict[Hashable, int] = {}
        for row, key in enumerate(keys):
            if key != "":
                groups.merge(row, firsts.setdefault(key, row))
    # Where similar rows form a chain through much of a file, its weakest links are left out.
    largest = min(max(len(copies) // FOLDS, SMALL_GROUP), LARGE_GROUP)
    for one, other in similar_pairs(texts).tolist() if texts else ():
        if groups.subset_size(one) + groups.subset_size(other) <= largest:
            groups.merge(one, other)
    firsts = {}
    return [firsts.setdefault(groups[row], row) for row in range(len(copies))]


def similar_pairs(texts: Sequence[str]) -> Pairs:
    """Return enough pairs to link all near-copies, with the most similar first."""
    parts = [_runs_in(texts[at : at + AT_ONCE]) for at in range(0, len(texts), AT_ONCE)]
    runs = _without_empty_columns(scipy.sparse.vstack(parts, format="csr"))
    rows_with = np.maximum(np.bincount(runs.indices), RARE)
    # A run's share of a squared norm is the square of its TF-IDF weight, here squared once more.
    weights = (np.log1p(len(texts) / rows_with) ** 4).astype(np.float32)
    pairs = _proposed(runs, weights)
    chunks = np.array_split(pairs, 1 + len(pairs) // AT_ONCE)
    shared = np.concatenate(
        [runs[some[:, 0]].multiply(runs[some[:, 1]]) @ weights for some in chunks]
    )
    shares = np.sort(shared[:, None] / (runs @ weights)[pairs], axis=1)
    cosines = np.sqrt(shares.prod(1))
    is_near = (cosines >= ALIKE) | ((shares[:, 1] >= QUOTED) & (shares[:, 0] >= QUOTING))
    return pairs[is_near][np.argsort(-cosines[is_near], kind="stable")]


def _runs_in(texts: Sequence[str]) -> scipy.sparse.csr_array:
    """Mark the runs that each text has, whatever its case, punctuation and line breaks."""
    plain = [" ".join(re.split(BETWEEN_WORDS, f" {t[:LONGEST].casefold()} ")) for t in texts]
    plain = [text.ljust(RUN) for text in plain]
    characters = np.frombuffer("".join(plain).encode("utf-32-le", "replace"), np.uint32)
    lengths = np.array([len(text) for text in plain])
    codes = np.zeros(len(characters), np.uint64)
    for offset in range(RUN):
        codes = (codes + np.roll(characters, -offset)) * np.uint64(0x9E3779B97F4A7C15)
    within = np.repeat(lengths.cumsum(), lengths) - np.arange(len(codes)) >= RUN
    columns = (codes[within] >> np.uint64(64 - BITS)).astype(np.int32)
    starts = np.concatenate([[0], (lengths - RUN + 1).cumsum()]).astype(np.int32)
    shape = len(texts), 1 << BITS
    runs = scipy.sparse.csr_array((np.ones(len(columns), bool), columns, starts), shape=shape)
    runs.sum_duplicates()
    return runs


def _without_empty_columns(runs: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    is_used = np.zeros(1 << BITS, bool)
    is_used[runs.indices] = True
    used = np.flatnonzero(is_used)
    numbers = np.empty(1 << BITS, np.int32)
    numbers[used] = np.arange(len(used))
    return scipy.sparse.csr_array((runs.data, numbers[runs.indices], runs.indptr))


def _proposed(runs: scipy.sparse.csr_array, weights: Float[np.ndarray, " runs"]) -> Pairs:
    """Pair the rows that tie in several races, each won by a run as often as its weight says."""
    generator = np.random.RandomState(0)
    times = (generator.exponential(size=len(weights)) / weights for _ in range(HASHES))
    winners = np.stack(
        [np.minimum.reduceat(t.astype(np.float32)[runs.indices], runs.indptr[:-1]) for t in times]
    )
    found = []
    for winner, tie_break in zip(winners, np.roll(winners, 1, axis=0), strict=True):
        order = np.lexsort((tie_break, winner))
        neighbours = np.stack([order[:-1], order[1:]], axis=1)[np.diff(winner[order]) == 0]
        agreeing = (winners[:, neighbours[:, 0]] == winners[:, neighbours[:, 1]]).sum(0)
        found.append(np.sort(neighbours[agreeing >= FEWEST_AGREEING], axis=1))
    rows = runs.shape[0]
    return np.stack(np.divmod(np.unique(np.concatenate(found) @ [rows, 1]), rows), axis=1)
