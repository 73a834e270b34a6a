"""Multi-head attention with its four projections."""

import math
from functools import partial
from typing import Any, NamedTuple

from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.layers.basic import Dense, initial_deviation
from nlm_jax.ops.kernels import Sight, blockwise_attention, fused_attention


class KeysValues(NamedTuple):
    """All that attention needs of the tokens that it looks at, and so what a cache keeps."""

    keys: Float[Array, "*batch key key_width"]
    values: Float[Array, "*batch key key_width"]


class Attention(nnx.Module):
    """Queries come from `x`, keys and values from `context`. In self-attention they are one."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        dense = partial(Dense, bias=config.biases, precision=config.precision, rngs=rngs)
        self.query, self.key, self.value = (
            dense(
                config.width, outputs, deviation=initial_deviation(config), axes=("width", "heads")
            )
            for outputs in (config.query_width, config.key_width, config.key_width)
        )
        deviation = initial_deviation(config, residual=True)
        self.output = dense(
            config.query_width, config.width, deviation=deviation, axes=("heads", "width")
        )

    def __call__(
        self,
        x: Float[Array, "*batch query width"],
        context: Float[Array, "*batch key width"] | KeysValues,
        visible: Bool[Array, "*#batch #query key"] | Sight | None = None,
        *,
        positions: Int[Array, "*batch query"] | None = None,
        bias: Float[Array, "*#batch heads query key"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "*batch query width"]:
        """A rotary model needs `positions`, unless `context` is another text than `x`.

        Given a `Sight` in place of a mask, and so no `bias`, it uses the config's kernel.
        """
        config = self.config
        if not isinstance(context, KeysValues):
            context = self.keys_values(context, positions)
        queries = self._turned(self.query(x), positions)
        if not config.scale_scores:
            queries *= math.sqrt(config.query_width // config.heads)  # which the op divides by
        if (
            isinstance(visible, Sight) and config.attention_class
        ):  # a kernel would pass its `attend` by
            visible = visible.mask()
        if not isinstance(visible, Sight):
            mixed = self.attend(queries, *context, visible, bias=bias, key=key)
        elif (kernel := config.attention_kernel) == "blockwise":
            mixed = blockwise_attention(queries, *context, visible, key=key, **self._options())
        else:
            mixed = fused_attention(kernel, queries, *context, visible, heads=config.heads)
        return self.output(mixed)

    def attend(
        self,
        queries: Float[Array, "*batch query width"],
        keys: Float[Array, "*batch key key_width"],
        values: Float[Array, "*batch key key_width"],
        visible: Bool[Array, "*#batch #query key"] | None,
        *,
        bias: Float[Array, "*#batch heads query key"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "*batch query width"]:
        """All that happens between the projections. A variant overrides this."""
        return ops.multi_head_attention(
            queries, keys, values, visible, bias=bias, key=key, **self._options()
        )

    def _options(self) -> dict[str, Any]:
        config = self.config
        rate = config.attention_dropout
        return {"heads": config.heads, "dropout_rate": rate, "precision": config.precision}

    def keys_values(
        self,
        context: Float[Array, "*batch key width"],
        positions: Int[Array, "*batch key"] | None = None,
    ) -> KeysValues:
        return KeysValues(self._turned(self.key(context), positions), self.value(context))

    def _turned(
        self, x: Float[Array, "*batch heads_wide"], positions: Int[Array, "*batch"] | None
    ) -> Float[Array, "*batch heads_wide"]:
        config = self.config
        if config.positions != "rotary" or positions is None:
            return x
        heads = x.reshape(*x.shape[:-1], -1, config.query_width // config.heads)
        return ops.rotary_positions(
            heads, positions, base=config.rotary_base, scaling=config.rotary_scaling
        ).reshape(x.shape)
