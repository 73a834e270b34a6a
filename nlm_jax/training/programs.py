"""Compiled programs, shared by the runs of one process, such as those of a sweep or a grid search.

JAX's own cache goes by the identity of a function, and each run makes its functions anew.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

MOST = 16  # that are kept


@dataclass(frozen=True)
class _Program:
    identity: tuple[Any, ...]
    lowered: list[jax.stages.Lowered] = field(compare=False)  # until it has been compiled


def lowered(traced: jax.stages.Traced, options: Any = None) -> Callable[[], jax.stages.Compiled]:
    """Return a function that compiles it, unless the very same program has been compiled before.

    The compiler's `options` tell apart programs that have the same text.
    """
    program = traced.lower()
    if sum(getattr(constant, "size", 1) for constant in traced.jaxpr.consts) > 2**16:
        return program.compile  # These would take longer to compare than they are worth.
    if "callback" in (text := program.as_text()):
        return program.compile  # The text does not say which Python function is called.
    digest = hashlib.sha256(f"{options}{text}".encode())
    for constant in traced.jaxpr.consts:
        digest.update(repr(_as_list(constant)).encode())
    return partial(
        _compiled, _Program((digest.digest(), program.in_tree, program.out_tree), [program])
    )


def _as_list(constant: Any) -> Any:
    is_key = jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(constant) if is_key else constant).tolist()


@lru_cache(maxsize=MOST)
def _compiled(program: _Program) -> jax.stages.Compiled:
    return program.lowered.pop().compile()
