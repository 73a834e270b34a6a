"""Capture a model's activations, or replace them. Both work under `jit`, `grad` and `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from nlm_jax.errors import NlmError, listing, suggestion
from nlm_jax.layers.basic import FeedForward
from nlm_jax.layers.hooks import SITES, Edit, Hooks
from nlm_jax.layers.stack import Stack
from nlm_jax.parameters import ModuleType


def capture(module: nnx.Module, *sites: str) -> Callable[..., tuple[Any, dict[str, Array]]]:
    """Return a function that calls `module`, and returns its output and its activations.

    The activations are a dict with an array for each of the `sites`, such as "residual" (the
    default) or "attention_weights". Each array has a leading axis of layers. In an encoder-decoder,
    the names start with their stack, as in "decoder.residual". The function works under `jit`,
    `grad` and `vmap`.
    """
    wanted = [found for site in sites or ["residual"] for found in _located(module, site)]

    def run(*arguments: Any, **options: Any) -> tuple[Any, dict[str, Array]]:
        copy: Any = nnx.clone(module)
        stacks = stacks_of(copy)
        for name, stack in stacks.items():
            stack.hooks = Hooks(stack.hooks.edits, tuple(s for n, s in wanted if n == name))
        output = copy(*arguments, **options)
        return output, {name + site: stacks[name].hooks.found[site] for name, site in wanted}

    return run


def edit(
    module: ModuleType,
    site: str,
    value: Any,
    *,
    layer: Any = None,
    head: Any = None,
    position: Any = None,
    neuron: Any = None,
) -> ModuleType:
    """Return a copy of `module` in which `value` replaces the activation at `site`.

    The copy shares the original's weights. `value` is a number, an array such as `capture` returns,
    or a function of the activation. `layer`, `head`, `position` and `neuron` each take one index or
    several, and restrict the edit to those. The indices may be traced.
    """
    copy = nnx.clone(module)
    (name, site), *others = _located(module, site)
    if others:
        raise NlmError(f"The model has two stacks.\nSay encoder.{site} or decoder.{site}.")
    if site.endswith("attention_scores"):
        raise NlmError("Scores can only be captured.\nEdit the queries, keys or attention_weights.")
    stack = stacks_of(copy)[name]
    config = stack.config
    heads = config.key_heads if site.endswith(("keys", "values")) else config.heads
    sizes = {"layer": config.layers, "head": heads, "neuron": config.feed_forward_width}
    only = {"layer": layer, "head": head, "position": position, "neuron": neuron}
    only = {axis: indices for axis, indices in only.items() if indices is not None}
    if foreign := only.keys() - {"layer", *SITES[site]}:
        raise NlmError(f"{site} has no axis for a {min(foreign)}.\nLeave that out.")
    if np.ndim(value) > len(SITES[site]) and len(value) != config.layers:
        raise NlmError(
            f"The value has the shape {value.shape}, but the model has {config.layers} layers.\n"
            f"Give {site} for all of them, or for one without that axis."
        )
    only = {axis: _counted(axis, indices, sizes.get(axis)) for axis, indices in only.items()}
    stack.hooks = Hooks((*stack.hooks.edits, Edit(site, value, only)))
    return copy


def stacks_of(module: object) -> dict[str, Stack]:
    """Map each prefix of activation names to its stack."""
    parts = nnx.iter_modules(module) if isinstance(module, nnx.Module) else ()
    found = {path: part for path, part in parts if isinstance(part, Stack)}
    return {f"{path[-1]}." if len(found) > 1 else "": stack for path, stack in found.items()}


def _located(module: nnx.Module, name: str) -> list[tuple[str, str]]:
    """Return the prefix of each stack that has the named site, together with that site."""
    stacks = stacks_of(module)
    which, dot, site = name.rpartition(".")
    if not stacks:
        raise NlmError(
            f"{type(module).__name__} has no Transformer blocks to look into.\n"
            "Give a Transformer's module, such as model.module."
        )
    if site not in SITES:
        raise NlmError(f"{site} is not a site. {suggestion(site, SITES)}")
    known = sites_of(module)
    if found := [(p, site) for p in stacks if which + dot in ("", p) and p + site in known]:
        return found
    raise NlmError(f"The model has no {name}.\nChoose from {listing(known, 40)}.")


def sites_of(module: nnx.Module) -> list[str]:
    """List the names of all the activations that a module has."""
    return [
        prefix + site
        for prefix, stack in stacks_of(module).items()
        for site in SITES
        if stack.config.cross_attention or "cross_" not in site
        if site != "feed_forward"
        or type(stack.blocks.feed_forward).__call__ is FeedForward.__call__
    ]


def _counted(axis: str, indices: Any, size: int | None) -> Any:
    """Check indices, and count them from 0. One that matched nothing would go unnoticed."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(indices)):
        return jax.numpy.asarray(indices) % size if size else indices
    indices = np.asarray(indices)
    is_whole = indices.dtype.kind in "iu" or not indices.size
    if not is_whole or not ((indices >= -(size or 0)) & (indices < (size or np.inf))).all():
        limit = f"to {size - 1}" if size else "up, counted from the start of a text"
        raise NlmError(f"The {axis} is {indices.tolist()}.\nGive whole numbers from 0 {limit}.")
    return indices % size if size else indices
