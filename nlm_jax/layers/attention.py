"""Multi-head attention with its four projections."""

from flax import nnx
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.layers.basic import Dense


class Attention(nnx.Module):
    """Queries come from `x`, keys and values from `context`. In self-attention they are one."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.query, self.key, self.value, self.output = (
            Dense(config.width, config.width, precision=config.precision, rngs=rngs)
            for _ in range(4)
        )

    def __call__(
        self,
        x: Float[Array, "batch query width"],
        context: Float[Array, "batch key width"],
        visible: Bool[Array, "#batch #query key"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch query width"]:
        mixed = ops.multi_head_attention(
            self.query(x),
            self.key(context),
            self.value(context),
            visible,
            heads=self.config.heads,
            dropout_rate=self.config.attention_dropout,
            key=key,
            precision=self.config.precision,
        )
        return self.output(mixed)
