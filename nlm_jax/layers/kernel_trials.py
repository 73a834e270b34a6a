"""Comparing an attention kernel with the plain op, forward and backward, on this machine."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from nlm_jax import console, ops
from nlm_jax.config.architecture import Kernel, TransformerConfig
from nlm_jax.errors import first_line
from nlm_jax.kernels import blockwise, fused
from nlm_jax.kernels.masks import MaskSpec
from nlm_jax.runtime import hardware

# Of the largest value. Rounding to bfloat16 gives under 0.01, and one wrong key far more.
TOLERANCE = 0.03
WINDOW = 40
LENGTH = 192  # One and a half tiles have shown faults that whole tiles do not.
MASKS: dict[str, dict[str, Any]] = {
    "full": {},
    "causal": {"causal": True},
    "causal window": {"causal": True, "window": WINDOW},
    "two-way window": {"window": WINDOW},
    "cross": {},
}
# The promises that a kernel is given about its rows.
LAYOUTS: dict[str, dict[str, Any]] = {
    "single": {"packed": False, "most_texts": None},
    "packed": {"packed": True, "most_texts": 4},
    "any": {"packed": True, "most_texts": None},
}
LAYOUT_OF_WAY = {"lengths": "single", "offsets": "packed", "mask": "any", "splash": "any"}


class Trial(NamedTuple):
    """One way of calling a kernel, in which it is compared with the plain op."""

    kernel: Kernel | str  # which may also be "windowed"
    mask: str
    layout: str
    head_width: int = 64
    group: int = 2  # of query heads that share a key-value head
    deterministic: bool = False


def trial_of(way: str, mask: str, **more: Any) -> Trial:
    """Return the trial for one of the ways in which a fused kernel is called."""
    return Trial("splash" if way == "splash" else "cudnn", mask, LAYOUT_OF_WAY[way], **more)


def mask_name(causal: bool, window: int | None, is_cross: bool = False) -> str:
    """Return the key of `MASKS` that stands for this rule."""
    if window:
        return "causal window" if causal else "two-way window"
    return "causal" if causal else "cross" if is_cross else "full"


def trusted_kernel(config: TransformerConfig, mask: str, deterministic: bool = False) -> Kernel:
    """Return the config's kernel if it passes its trial here, or else the next one that does."""
    kernel = config.attention_kernel
    assert kernel != "plain"
    rule = MASKS[mask]
    if hardware.present_devices().platform == "cpu":  # The program is for other devices.
        return kernel
    options = {
        "head_width": config.query_width // config.heads,
        "group": config.heads // config.key_heads,
        "deterministic": deterministic,
    }
    while kernel != "blockwise":
        layout = config.packed, config.most_texts
        way = fused.way_of(kernel, "causal" in rule, rule.get("window"), *layout)
        if _passes(trial_of(way, mask, **options)):
            break
        kernel = "cudnn-masked" if way == "offsets" else "blockwise"
    return kernel


@cache  # A process tries it once, and warns once.
def _passes(trial: Trial) -> bool:
    # Another thread is outside any function that is being traced, and so can run the trial.
    with ThreadPoolExecutor(1) as pool:
        fault = pool.submit(fault_in, trial).result()
    if fault:
        console.warn(
            f"The {trial.kernel} attention kernel is not used for {trial.layout} rows with a "
            f"{trial.mask} mask, since {fault}. nlm check shows what else works here."
        )
    return not fault


def fault_in(trial: Trial) -> str | None:
    """Say how the kernel fails the trial, if it does."""
    try:
        error = largest_error(trial)
    except Exception as failure:  # JAX, XLA and cuDNN raise all kinds.
        return f"it failed with {type(failure).__name__}: {first_line(failure)}"
    return None if error <= TOLERANCE else f"it differs from the plain op by {error:.0%}"


def largest_error(trial: Trial) -> float:
    """Return the largest error in the output or a gradient, as a share of its largest value."""
    length = blockwise.LONGEST_PLAIN + LENGTH if trial.kernel == "blockwise" else LENGTH
    key_length = length * 2 // 3 if trial.mask == "cross" else length
    segments = _segments(trial.layout, length), _segments(trial.layout, key_length)
    heads = 2 * trial.group
    draws = np.random.default_rng(0)
    of_queries = len(segments[0]), length, heads * trial.head_width
    of_keys = len(segments[0]), key_length, 2 * trial.head_width
    arrays = [
        draws.standard_normal(shape).astype(jnp.bfloat16).astype(np.float32)
        for shape in (of_queries, of_keys, of_keys, of_queries)
    ]
    plain = partial(ops.multi_head_attention, heads=heads)

    def both(arrays: list[Array], segments: tuple[Array, Array]) -> tuple[list[Array], ...]:
        mask = MaskSpec(*segments, **MASKS[trial.mask])
        attends = _kernel(trial, plain, heads), lambda q, k, v, mask: plain(q, k, v, mask.dense())
        return tuple(_with_gradients(attend, arrays, mask) for attend in attends)

    options = hardware.compiler_options(jax.default_backend(), 1, trial.deterministic)
    found, expected = jax.device_get(jax.jit(both, compiler_options=options)(arrays, segments))
    pairs = zip(found, expected, strict=True)
    return float(np.max([np.abs(ours - true).max() / np.abs(true).max() for ours, true in pairs]))


def _kernel(trial: Trial, plain: Callable[..., Array], heads: int) -> Callable[..., Array]:
    if trial.kernel == "blockwise":
        return partial(blockwise.blockwise_attention, plain)
    if trial.kernel == "windowed":
        return partial(blockwise.windowed_attention, plain)
    options: Any = LAYOUTS[trial.layout] | {"interpret": jax.default_backend() == "cpu"}
    return partial(fused.fused_attention, trial.kernel, heads=heads, **options)  # type: ignore[arg-type]


def _with_gradients(
    attend: Callable[..., Array], arrays: list[Array], mask: MaskSpec
) -> list[Array]:
    # Multiplying keeps a NaN in the padding, which would spread in training too.
    is_text = (mask.query_segments != 0)[..., None]
    *inputs, direction = arrays
    output, backward = jax.vjp(lambda *x: attend(*x, mask).astype(jnp.float32) * is_text, *inputs)
    return [output, *backward(direction)]


def _segments(layout: str, length: int) -> Int[np.ndarray, "rows length"]:
    """Make a full row, a padded one and an empty one, and whatever else the layout allows."""
    rows = [[1] * 12, [1] * 7 + [0] * 5, [0] * 12]
    if layout != "single":
        rows += [[1, 1, 1, 2, 4, 4, 4, 4, 4, 4, 4, 0], [0] * 5 + [1] * 7]
    if layout == "any":
        rows += [[1, 1, 0, 1, 1, 9, 9, 9, 2, 2, 2, 2]]
    # The texts end in the middle of a tile, and not at its edge.
    return np.array(rows, np.int32)[:, np.minimum(np.arange(3, length + 3) * 12 // length, 11)]
