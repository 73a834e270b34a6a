"""Holding rows out for evaluation. Copies of a text always stay on one side."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from jaxtyping import Bool, Int

SPLIT_SEED = 0  # not the run's, so that runs with different seeds are scored on the same rows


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
