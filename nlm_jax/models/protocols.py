"""What the rest of the library asks of a model, and the functions that serve any such model."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from nlm_jax import ops
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.errors import NlmError, suggestion
from nlm_jax.layers.positions import tokens_at
from nlm_jax.layers.shapes import DropoutKey, Hidden, Ids, Indices, Pooled, Starts, Vectors, Weights
from nlm_jax.ops.linear import matmul

Inputs = dict[str, Array]  # the arguments with which a model is called
SummedLoss = tuple[Float[Array, ""], Float[Array, ""]]  # a weighted sum, and the sum of the weights
POOLINGS = ("mean", "max", "first", "last")
LOWEST = -1e9  # The maximum of no tokens is finite, so that an empty slot gives no NaN.


class Backbone(Protocol):
    """A model that gives each token a vector, and so can go under a head.

    `Encoder`, `Elmo` and `WordVectors` are backbones.
    """

    @property
    def config(self) -> NetworkConfig:
        """Return the model's architecture."""

    def __call__(
        self,
        ids: Ids,
        segments: Ids | None = None,
        types: Ids | None = None,
        *,
        positions: Int[Array, "#batch length"] | None = None,
        read: Indices | None = None,
        key: DropoutKey = None,
    ) -> Float[Array, "batch out width"]:
        """Return a vector for each token or each index in `read`. See `Encoder`."""

    def hidden_states(
        self, ids: Ids, segments: Ids, types: Ids | None = None, *, layer: int
    ) -> Vectors:
        """Return each token's vector after `layer` layers. Layer 0 is the embeddings."""


class Generator(Protocol):
    """A model that writes one token after another, and keeps a cache of what it has read.

    `Decoder`, `EncoderDecoder` and `Seq2Seq` are generators.
    """

    @property
    def config(self) -> NetworkConfig:
        """Return the model's architecture."""

    def vectors(self, *inputs: Any, **options: Any) -> Vectors:
        """Return the final hidden states. The arguments are those with which it is called."""

    def to_logits(self, x: Hidden) -> Float[Array, "*batch vocabulary"]:
        """Return the next-token logits for some of the final hidden states."""

    def summed_loss(
        self, inputs: Inputs, targets: Ids, weights: Weights, smoothing: float, key: DropoutKey
    ) -> SummedLoss:
        """Return the weighted sum of the cross-entropies, computed in chunks, and its weight."""

    def start(self, ids: Ids, segments: Ids, room: int) -> tuple[Int[Array, " batch"], Any, Any]:
        """Return the first step's arguments: tokens, a cache, and a source that never changes."""

    def step(
        self, tokens: Int[Array, " batch"], cache: Any, source: Any
    ) -> tuple[Float[Array, "batch vocabulary"], Any]:
        """Read one more token in each row, and return next-token logits and the new cache.

        The source may have fewer rows. Each is then shared by adjacent rows, which are its beams.
        """


def has_shortcut(module: object, method: str) -> bool:
    """Say whether the module has a method that may stand in for calling it.

    An inherited method may not if a subclass has overridden how the logits are computed.
    """
    kinds = type(module).__mro__
    for at, kind in enumerate(kinds):
        if method in vars(kind):
            return True
        inherited = {name for base in kinds[at + 1 :] for name in vars(base)}
        if vars(kind).keys() & inherited & {"__call__", "vectors", "to_logits"}:
            return False
    return False


def next_token_loss(
    module: nnx.Module, batch: dict[str, Any], key: DropoutKey = None, smoothing: float = 0.0
) -> SummedLoss:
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
        return model.summed_loss(inputs, targets, weights, smoothing, key)
    losses = ops.cross_entropy(model(**inputs, key=key), targets, smoothing=smoothing)
    return (losses * weights).sum(), weights.sum()


def pool(x: Vectors, segments: Ids, starts: Starts, pooling: str = "mean") -> Pooled:
    """Return one vector for each of the texts that begin at the indices `starts`.

    `pooling` takes the "mean" or the "max" of a text's vectors, or its "first" or "last" one.
    """
    if pooling not in POOLINGS:
        raise NlmError(f"The pooling is {pooling!r}. {suggestion(pooling, POOLINGS)}")
    if pooling == "first":
        return tokens_at(x, starts)
    if pooling == "last":
        return tokens_at(x, last_tokens(segments, starts))
    in_text = ops.segment_mask(tokens_at(segments, starts), segments)
    if pooling == "max":
        return jnp.where(in_text[..., None], x[:, None], LOWEST).max(2)
    return matmul(in_text / jnp.maximum(in_text.sum(-1, keepdims=True), 1), x, "float32")


def last_tokens(
    segments: Ids, starts: Starts, counts: Bool[Array, "batch length"] | bool = True
) -> Starts:
    """Return the index of each text's last token that `counts`, or of its first if none does."""
    in_text = ops.segment_mask(tokens_at(segments, starts), segments * counts)
    indices = jax.lax.iota(jnp.int32, segments.shape[1])  # An export leaves the length open.
    return jnp.maximum(starts, (in_text * indices).max(-1))
