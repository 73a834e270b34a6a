"""The places in a block where an activation can be captured or replaced."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from nlm_jax.errors import NlmError
from nlm_jax.layers.shapes import Ids

_OF_THE_STREAM = ("residual_in", "residual_mid", "feed_forward_output", "residual")
_OF_ATTENTION: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("queries", "keys", "values", "heads"), ("batch", "position", "head", "width")),
    "attention_scores": ("batch", "head", "position", "key"),
    "attention_weights": ("batch", "head", "position", "key"),
    "attention_output": ("batch", "position", "width"),
}
# The axes of each site's activation, in one layer.
SITES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_OF_THE_STREAM, ("batch", "position", "width")),
    "feed_forward": ("batch", "position", "neuron"),
    **_OF_ATTENTION,
    **{f"cross_{site}": axes for site, axes in _OF_ATTENTION.items()},
}


@dataclass(frozen=True, eq=False)
class Edit:
    """A replacement for the activation at one site, as `nlm_jax.edit` asks for it."""

    site: str
    value: Any  # a number, an array, or a function of the activation
    only: dict[str, Any]  # the indices that it applies to, by axis or "layer"


@dataclass(frozen=True, eq=False)
class Hooks:
    """What a stack is to edit and to capture. It leaves what it has captured in `found`."""

    edits: tuple[Edit, ...] = ()
    captured: tuple[str, ...] = ()
    found: dict[str, Array] = field(default_factory=dict)
    # With this, each captured activation is shown to it with its site, and is not kept.
    observer: "Callable[[str, Array, Hook], None] | None" = None

    def __bool__(self) -> bool:
        return bool(self.edits or self.captured)


@dataclass(frozen=True)
class Hook:
    """One layer's part of a stack's `Hooks`. A block passes each activation through it.

    The default does nothing. `nlm_jax.capture` and `nlm_jax.edit` make the others.
    """

    hooks: Hooks = field(default_factory=Hooks)
    layer: Any = None
    positions: Ids | None = None  # of the tokens in their texts
    key_positions: Ids | None = None
    segments: Ids | None = None
    prefix: str = ""
    seen: dict[str, Array] = field(default_factory=dict)

    def over(self, positions: Ids, key_positions: Ids, prefix: str = "") -> Self:
        """Return the hook for an attention layer whose queries and keys have these positions."""
        return replace(self, positions=positions, key_positions=key_positions, prefix=prefix)

    def edits(self, site: str) -> list[Edit]:
        """Return the edits of a site."""
        return [edit for edit in self.hooks.edits if edit.site == self.prefix + site]

    def wants(self, site: str) -> bool:
        """Say whether a site is edited or captured."""
        return bool(self.edits(site)) or self.prefix + site in self.hooks.captured

    def __call__(self, site: str, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Return the activation `x` after any edits of its site, and capture it if asked to."""
        for edit in self.edits(site):
            x = self._edited(edit, x)
        if self.prefix + site not in self.hooks.captured:
            return x
        if self.hooks.observer:
            self.hooks.observer(self.prefix + site, x, self)
        else:
            self.seen[self.prefix + site] = x.astype(jnp.float32)
        return x

    def by_head(
        self, site: str, x: Float[Array, "*batch heads_wide"], heads: int
    ) -> Float[Array, "*batch heads_wide"]:
        """Pass an activation whose heads are concatenated through the hook, head by head."""
        if not self.wants(site):
            return x
        return self(site, x.reshape(*x.shape[:-1], heads, -1)).reshape(x.shape)

    def _edited(self, edit: Edit, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        where = self._indices(edit.site, x.shape)
        chosen = jnp.array(True)
        for axis, wanted in edit.only.items():
            chosen &= (where[axis][..., None] == jnp.ravel(jnp.asarray(wanted))).any(-1)
        try:
            new = edit.value(x) if callable(edit.value) else jnp.asarray(edit.value)
            new = new[self.layer] if new.ndim > x.ndim else new
            if new.ndim == x.ndim and len(new) == 1 and not callable(edit.value):
                new, is_covered = _by_position(new, SITES[edit.site], where)
                chosen &= is_covered
            return jnp.where(chosen, jnp.broadcast_to(new, x.shape), x).astype(x.dtype)
        except jax.errors.TracerArrayConversionError as error:
            raise NlmError(
                "An edit's function runs under jit.\nWrite it with jax.numpy."
            ) from error
        except ValueError as error:
            shape = "" if callable(edit.value) else f" of the shape {jnp.shape(edit.value)}"
            raise NlmError(
                f"An edit{shape} does not fit {edit.site}, whose axes are "
                f"{', '.join(SITES[edit.site])}.\nGive a number, a vector as long as the last "
                "axis, or what was captured there, with its batch axis."
            ) from error

    def _indices(self, site: str, shape: tuple[int, ...]) -> dict[str, Any]:
        """Return each element's index on each axis. A token's index is its position."""
        axes = SITES[site]
        where = dict(zip(axes, jnp.indices(shape, sparse=True), strict=True))
        are_keys = site.endswith(("keys", "values"))
        of_tokens = {"position": self.key_positions if are_keys else self.positions}
        if "key" in axes:
            of_tokens["key"] = self.key_positions
        for axis, positions in of_tokens.items():
            others = [n for n, other in enumerate(axes) if other not in ("batch", axis)]
            where[axis] = jnp.expand_dims(jnp.asarray(positions), others)
        return where | {"layer": jnp.asarray(self.layer)}


NO_HOOK = Hook()


def _by_position(
    one_text: Float[Array, "*of_one"], axes: tuple[str, ...], where: dict[str, Any]
) -> tuple[Float[Array, "*shape"], Bool[Array, "..."]]:
    """Spread one text's activations to the same positions of every text, as far as they reach."""
    indices = []
    is_covered = jnp.array(True)
    for axis, size in zip(axes, one_text.shape, strict=True):
        if axis in ("position", "key") and size > 1:
            is_covered &= where[axis] < size
        elif size not in (1, where[axis].size):
            raise ValueError(axis)
        indices.append(jnp.minimum(where[axis], size - 1))
    return one_text[tuple(indices)], is_covered
