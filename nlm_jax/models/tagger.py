"""An encoder with a head on every token: for tags, or for where an answer starts and ends."""

from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.config.architecture import HeadConfig, NetworkConfig
from nlm_jax.kernels.random_bits import split_key
from nlm_jax.layers import Dense
from nlm_jax.models.classifier import SequenceHead
from nlm_jax.models.encoder import encoder_for


class TokenHead(nnx.Module):
    """A head of one layer, `x W + b`."""

    def __init__(self, width: int, config: HeadConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.output = Dense(width, config.outputs, rngs=rngs)

    def __call__(
        self, x: Float[Array, "*batch width"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch outputs"]:
        return self.output(ops.dropout(x, self.config.dropout, key))


def token_head(width: int, config: HeadConfig, *, rngs: nnx.Rngs) -> TokenHead | SequenceHead:
    """Build a head for tokens. It is one layer, except that ModernBERT's is a sequence's head."""
    return (SequenceHead if config.norm_like else TokenHead)(width, config, rngs=rngs)


class TokenClassifier(nnx.Module):
    """An encoder with a head on every token, for tagging or extractive question answering."""

    def __init__(self, config: NetworkConfig, head: HeadConfig, *, rngs: nnx.Rngs) -> None:
        self.encoder = encoder_for(config, rngs=rngs)
        self.head = token_head(config.width, head, rngs=rngs)

    def __call__(
        self,
        ids: Int[Array, "batch length"],
        segments: Int[Array, "batch length"] | None = None,
        types: Int[Array, "batch length"] | None = None,
        *,
        positions: Int[Array, "#batch length"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch length outputs"]:
        """Return logits for each token. The arguments are as in `Encoder`."""
        encoder_key, head_key = split_key(key, 2)
        x = self.encoder(ids, segments, types, positions=positions, key=encoder_key)
        return self.head(x, key=head_key)
