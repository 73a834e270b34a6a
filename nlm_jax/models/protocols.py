"""What the rest of the library asks of a model, and the loss of one that predicts next tokens."""

from typing import Any, Protocol

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from nlm_jax import ops
from nlm_jax.config.architecture import NetworkConfig


class Backbone(Protocol):
    """A model that gives each token a vector, and so can go under a head.

    `Encoder`, `Elmo` and `WordVectors` are backbones.
    """

    @property
    def config(self) -> NetworkConfig:
        """Return the model's architecture."""

    def __call__(
        self,
        ids: Int[Array, "batch length"],
        segments: Int[Array, "batch length"] | None = None,
        types: Int[Array, "batch length"] | None = None,
        *,
        positions: Int[Array, "#batch length"] | None = None,
        read: Int[Array, "batch out"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch out width"]:
        """Return a vector for each token or each index in `read`. See `Encoder`."""

    def hidden_states(
        self,
        ids: Int[Array, "batch length"],
        segments: Int[Array, "batch length"],
        types: Int[Array, "batch length"] | None = None,
        *,
        layer: int,
    ) -> Float[Array, "batch length width"]:
        """Return each token's vector after `layer` layers. Layer 0 is the embeddings."""


class Generator(Protocol):
    """A model that writes one token after another, and keeps a cache of what it has read.

    `Decoder`, `EncoderDecoder` and `Seq2Seq` are generators.
    """

    @property
    def config(self) -> NetworkConfig:
        """Return the model's architecture."""

    def vectors(self, *inputs: Any, **options: Any) -> Float[Array, "batch length width"]:
        """Return the final hidden states. The arguments are those with which it is called."""

    def to_logits(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch vocabulary"]:
        """Return the next-token logits for some of the final hidden states."""

    def summed_loss(
        self,
        inputs: dict[str, Array],
        targets: Int[Array, "batch length"],
        weights: Float[Array, "batch length"],
        *,
        smoothing: float = 0.0,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Return the weighted sum of the cross-entropies, computed in chunks, and its weight."""

    def start(
        self, ids: Int[Array, "batch length"], segments: Int[Array, "batch length"], room: int
    ) -> tuple[Int[Array, " batch"], Any, Any]:
        """Return the first step's arguments: tokens, a cache, and a source that never changes."""

    def step(
        self, tokens: Int[Array, " batch"], cache: Any, source: Any
    ) -> tuple[Float[Array, "batch vocabulary"], Any]:
        """Read one more token in each row, and return next-token logits and the new cache.

        The source may have fewer rows. Each is then shared by adjacent rows, which are its beams.
        """


def has_shortcut(module: object, method: str) -> bool:
    """Say whether the module has a method that may stand in for calling it.

    An inherited method may not if a subclass has changed how the logits are computed.
    """
    for kind in type(module).__mro__:
        if method in vars(kind):
            return True
        if vars(kind).keys() & {"__call__", "vectors", "to_logits"}:
            return False
    return False


def next_token_loss(
    module: nnx.Module,
    batch: dict[str, Any],
    key: PRNGKeyArray | None = None,
    smoothing: float = 0.0,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Return the summed cross-entropy of a batch's next tokens and its weight, as `fit` takes them.

    The batch has the module's `inputs`, the token that follows each as `targets`, and optionally
    `weights`. Padding has no weight. The library's models compute the loss in chunks, and never
    hold all the logits. Any other module gives its logits as `module(**inputs, key=key)`.
    """
    model: Any = module
    inputs = batch["inputs"]
    targets = batch["targets"]
    weights = jnp.broadcast_to(jnp.asarray(batch.get("weights", 1), jnp.float32), targets.shape)
    if "segments" in inputs:  # Padding's id may be the end token's too, so its segment marks it.
        weights *= inputs["segments"] != 0
    if has_shortcut(module, "summed_loss"):
        return model.summed_loss(inputs, targets, weights, smoothing=smoothing, key=key)
    losses = ops.cross_entropy(model(**inputs, key=key), targets, smoothing=smoothing)
    return (losses * weights).sum(), weights.sum()
