"""One side's rates of a large matrix product, in GFLOP/s for each precision, as JSON.

python -m experiments.benchmarks.speed.matmul nlm_jax|torch
"""

import json
import sys
import timeit
from collections.abc import Callable

ROWS, INNER, COLUMNS = 1024, 768, 3072  # BERT-base's feed-forward layer
SHAPES = (ROWS, INNER), (INNER, COLUMNS)
PRECISIONS = "float32", "bfloat16"


def ours(precision: str) -> Callable[[], object]:
    import jax

    a, b = (jax.random.normal(jax.random.key(0), shape, precision) for shape in SHAPES)
    product = jax.jit(lambda a, b: jax.numpy.matmul(a, b, preferred_element_type="float32"))
    product(a, b)  # compiles it
    return lambda: product(a, b).block_until_ready()


def theirs(precision: str) -> Callable[[], object]:
    import torch

    from experiments.benchmarks.speed.peer_setup import DEVICE

    a, b = (torch.randn(shape, dtype=getattr(torch, precision), device=DEVICE) for shape in SHAPES)
    (a[:1] @ b)[0, 0].item()  # loads the kernels
    return lambda: (a @ b)[0, 0].item()


def best_seconds(product: Callable[[], object]) -> float:
    """Return the best of the tries that fit in a second, since emulated bfloat16 is slow."""
    seconds: list[float] = []
    while sum(seconds) < 1:
        seconds.append(timeit.timeit(product, number=1))
    return min(seconds)


if __name__ == "__main__":
    side = {"nlm_jax": ours, "torch": theirs}[sys.argv[1]]
    operations = 2 * ROWS * INNER * COLUMNS
    print(json.dumps({p: operations / best_seconds(side(p)) / 1e9 for p in PRECISIONS}))
