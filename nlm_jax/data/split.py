"""Holding examples out for evaluation."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from nlm_jax.data.examples import Example

SPLIT_SEED = 0  # not the run's, so that runs with different seeds are scored on the same rows


def stratified_split(
    examples: Sequence[Example],
    strata: Sequence[Hashable],
    share: float,
    shared: slice = slice(None),
) -> tuple[list[Example], list[Example]]:
    """Hold out `share` of each stratum: at least one example, and never all.

    Copies of a text stay on one side, so the score does not reward having seen it. Examples
    are copies if they agree in the `shared` ones of their texts.
    """
    copies: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for index, example in enumerate(examples):
        copies[example.texts[shared]].append(index)
    groups: dict[Hashable, list[list[int]]] = defaultdict(list)
    for indices in copies.values():
        groups[strata[indices[0]]].append(indices)

    generator = np.random.RandomState(SPLIT_SEED)  # whose stream no NumPy release will change
    held_out: set[int] = set()
    left = Counter(strata)
    for members in groups.values():
        target = len(held_out) + max(1, round(share * sum(map(len, members))))
        for member in generator.permutation(len(members)):
            if len(held_out) >= target:
                break
            taken = Counter(strata[index] for index in members[member])  # copies may disagree
            if all(count < left[stratum] for stratum, count in taken.items()):
                left.subtract(taken)
                held_out.update(members[member])
    return (
        [example for index, example in enumerate(examples) if index not in held_out],
        [examples[index] for index in sorted(held_out)],
    )


def seen_in_both(train: Sequence[Example], held_out: Sequence[Example]) -> list[Example]:
    """The evaluation examples whose text is also trained on."""
    seen = {example.texts for example in train}
    return [example for example in held_out if example.texts in seen]
