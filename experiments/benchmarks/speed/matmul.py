"""One side's rates of a large matrix product, in GFLOP/s for each precision, as JSON.

python -m experiments.benchmarks.speed.matmul nlm_jax|torch
"""

import json
import sys
import timeit
from collections.abc import Callable

ROWS, INNER, COLUMNS = 1024, 768, 3072  # BERT-base's feed-forward layer
SHAPES = (ROWS, INNER), (INNER, COLUMNS)


def ours(precision: str) -> Callable[[], object]:
    import jax

    a, b = (jax.random.normal(jax.random.key(0), shape, precision) for shape in SHAPES)
    product = jax.jit(lambda a, b: jax.numpy.matmul(a, b, preferred_element_type="float32"))
    return lambda: product(a, b).block_until_ready()


def theirs(precision: str) -> Callable[[], object]:
    import torch

    from experiments.benchmarks.speed.peer_setup import DEVICE

    a, b = (torch.randn(shape, dtype=getattr(torch, precision), device=DEVICE) for shape in SHAPES)
    return lambda: (a @ b)[0, 0].item()


if __name__ == "__main__":
    product = {"nlm_jax": ours, "torch": theirs}[sys.argv[1]]
    best = {p: min(timeit.repeat(product(p), number=1, repeat=30)) for p in ("float32", "bfloat16")}
    print(json.dumps({p: 2 * ROWS * INNER * COLUMNS / best[p] / 1e9 for p in best}))
