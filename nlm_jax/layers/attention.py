"""Multi-head attention with its four projections."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from nlm_jax import ops
from nlm_jax.config.architecture import TransformerConfig
from nlm_jax.errors import NlmError
from nlm_jax.kernels import blockwise
from nlm_jax.kernels.blockwise import LONGEST_PLAIN
from nlm_jax.kernels.fused import fused_attention, way_of
from nlm_jax.kernels.masks import MaskSpec
from nlm_jax.layers.basic import Dense, initial_deviation
from nlm_jax.layers.hooks import NO_HOOK, Hook
from nlm_jax.layers.kernel_trials import mask_name, trusted_kernel
from nlm_jax.layers.positions import Bias, Distances
from nlm_jax.layers.shapes import DropoutKey, Hidden
from nlm_jax.parameters import with_sown

Queries = Float[Array, "*batch query width"]  # or any other vector for each query
Keys = Float[Array, "*batch key key_width"]  # or values
Scores = Float[Array, "*#batch heads query key"]
Visible = Bool[Array, "*#batch #query key"]
Mask = Visible | MaskSpec | None
TokenPositions = Int[Array, "*batch tokens"]
HIDDEN = -1e9  # Added to a score, it gives no weight, and no NaN where all are hidden.


class KeysValues(NamedTuple):
    """All that attention needs of the tokens that it attends to, and so what a KV cache keeps."""

    keys: Keys
    values: Keys


class HeadNorm(nnx.Module):
    """QK-norm, of queries or keys of this `width`. Heads that are normed apart share its scale."""

    def __init__(self, config: TransformerConfig, width: int) -> None:
        self.epsilon = config.norm_epsilon
        is_across_heads = config.qk_norm == "across_heads"
        head_width = config.query_width // config.heads
        self.scale = nnx.Param(jnp.ones(width if is_across_heads else head_width))

    def __call__(self, x: Float[Array, "*batch heads_wide"]) -> Float[Array, "*batch heads_wide"]:
        return ops.qk_norm(x, self.scale[...], epsilon=self.epsilon)


class Attention(nnx.Module):
    """Multi-head attention, with its query, key, value and output projections.

    To write a variant, override `transform_queries`, `transform_keys`, `score_bias` or `attend`.
    """

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        dense = partial(Dense, bias=config.biases, precision=config.precision, rngs=rngs)
        project = partial(dense, deviation=initial_deviation(config), axes=("width", "heads"))
        self.query = project(config.width, config.query_width)
        self.key = project(config.width, config.key_width)
        self.value = project(config.width, config.key_width)
        deviation = initial_deviation(config, residual=True)
        dense = partial(dense, bias=config.biases and config.attention_output_bias)
        self.output = dense(
            config.query_width, config.width, deviation=deviation, axes=("heads", "width")
        )
        self.query_norm = HeadNorm(config, config.query_width) if config.qk_norm else None
        self.key_norm = HeadNorm(config, config.key_width) if config.qk_norm else None

    def __call__(
        self,
        x: Queries,
        context: Float[Array, "*batch key width"] | KeysValues,
        mask: Mask = None,
        *,
        positions: TokenPositions | None = None,
        key_positions: TokenPositions | None = None,
        bias: Bias | None = None,
        hook: Hook = NO_HOOK,
        key: DropoutKey = None,
    ) -> Queries:
        """Attend from `x` to `context`, and return a new vector for each token of `x`.

        In self-attention, `context` is `x` itself and `positions` are given. They are also the
        keys' positions, unless `key_positions` is given. By default they count from 0. An array
        as `mask` hides more keys than a causal config or a window does, and never fewer. Dropout
        is on only with a `key`.
        """
        if not isinstance(mask, MaskSpec) and self._is_to_itself(x, context, positions):
            mask, positions = self._as_configured(x, mask, positions, bias)
        config = self.config
        key_positions = positions if key_positions is None else key_positions
        if not isinstance(context, KeysValues):
            context = self.keys_values(context, key_positions)
        queries = self.query(x) if self.query_norm is None else self.query_norm(self.query(x))
        queries = self._scaled(self.transform_queries(queries, positions))
        queries = hook.by_head("queries", queries, config.heads)
        keys = hook.by_head("keys", context.keys, config.key_heads)
        values = hook.by_head("values", context.values, config.key_heads)
        if isinstance(bias, Distances):
            bias = self._disentangled(queries, keys, bias)
        terms: Any = {"bias": bias, "positions": positions, "key_positions": key_positions}
        mixed = self._by_best_kernel((queries, keys, values), mask, key, terms)
        if hook.wants("attention_scores"):
            hook("attention_scores", self._scores(queries, keys, self._whole_bias(**terms)))
        if hook.wants("attention_weights"):
            weights = self._weights(queries, keys, mask, self._whole_bias(**terms), key)
            weights = hook("attention_weights", weights)
            mixed = self._mixed(weights, values, mask) if hook.edits("attention_weights") else mixed
        return self.output(hook.by_head("heads", mixed, config.heads))

    def _is_to_itself(self, x: Array, context: Array | KeysValues, positions: Array | None) -> bool:
        """Say whether this is self-attention. Under `jit`, an array that is passed twice is two."""
        config = self.config
        if config.cross_attention or isinstance(context, KeysValues):
            return context is x
        has_order = config.causal or config.window or config.positions == "rotary"
        if context.shape != x.shape and has_order and positions is None:
            raise NlmError(
                "The config is for self-attention, but the context is another text.\n"
                "For cross-attention, set cross_attention=True in it."
            )
        return context.shape == x.shape

    def _as_configured(
        self, x: Array, mask: Array | None, positions: Array | None, bias: Bias | None
    ) -> tuple[Visible | None, TokenPositions]:
        """Return the mask and the positions of a layer that is called outside a block."""
        config = self.config
        check_stands_alone(config, bias)
        indices = jnp.arange(x.shape[-2])
        if config.causal or config.window:
            visible = ops.distance_mask(
                indices, indices, causal=config.causal, window=config.window
            )
            mask = visible if mask is None else jnp.logical_and(mask, visible)
        return mask, jnp.broadcast_to(indices, x.shape[:-1]) if positions is None else positions

    def keys_values(
        self, context: Float[Array, "*batch key width"], positions: TokenPositions | None = None
    ) -> KeysValues:
        """Project `context` to keys and values, and return them as a KV cache stores them."""
        keys = self.key(context) if self.key_norm is None else self.key_norm(self.key(context))
        keys = self.transform_keys(keys, positions)
        values = self.value(context)
        return KeysValues(keys.astype(values.dtype), values)

    def transform_queries(self, queries: Queries, positions: TokenPositions | None) -> Queries:
        """Return the projected queries, transformed. The default applies any rotary embedding."""
        return self.apply_rope(queries, positions)

    def transform_keys(self, keys: Keys, positions: TokenPositions | None) -> Keys:
        """Return the projected keys, transformed. The default applies any rotary embedding."""
        return self.apply_rope(keys, positions)

    def score_bias(self, positions: TokenPositions, key_positions: TokenPositions) -> Scores | None:
        """Return a bias to add to self-attention's scores. The default is `None`, for no bias."""
        return None

    def attend(
        self,
        queries: Queries,
        keys: Keys,
        values: Keys,
        visible: Visible | None,
        *,
        bias: Scores | None = None,
        key: DropoutKey = None,
    ) -> Queries:
        """Compute `softmax(Q K^T / sqrt(d_k) + bias) V` in each head, and concatenate the heads."""
        config = self.config
        options: Any = {"dropout_rate": config.attention_dropout, "precision": config.precision}
        return ops.multi_head_attention(
            queries, keys, values, visible, heads=config.heads, bias=bias, key=key, **options
        )

    def apply_rope(self, x: Hidden, positions: TokenPositions | None) -> Hidden:
        """Return `x` with rotary embeddings applied, or unchanged if the model has none."""
        config = self.config
        if config.positions != "rotary" or positions is None:
            return x
        heads = x.reshape(*x.shape[:-1], -1, config.query_width // config.heads)
        waves: Any = {"base": config.rotary_base, "scaling": config.rotary_scaling}
        turned = ops.rotary_positions(heads, positions, width=config.rotary_width, **waves)
        return turned.reshape(x.shape).astype(x.dtype)

    def _scaled(self, queries: Queries) -> Queries:
        """Rescale the queries of a model that does not divide by the root of a head's width."""
        width = queries.shape[-1] // self.config.heads
        wanted = (self.config.score_width or width) if self.config.scale_scores else 1
        return queries if wanted == width else queries * math.sqrt(width / wanted)

    def _disentangled(self, queries: Queries, keys: Keys, distances: Distances) -> Scores:
        """Return the position scores, for which distances are projected as the tokens are."""
        of_distances = self._scaled(self.query(distances.vectors)), self.key(distances.vectors)
        q, k, q_d, k_d = (
            ops.split_heads(x, self.config.heads) for x in (queries, keys, *of_distances)
        )
        precision = self.config.precision
        return ops.disentangled_scores(q, k, q_d, k_d, distances.buckets, precision=precision)

    def _whole_bias(self, bias: Scores | None, positions: Any, key_positions: Any) -> Scores | None:
        """Add a variant's `score_bias` to that of any relative positions."""
        if positions is None or key_positions is None:
            return bias
        added = self.score_bias(positions, key_positions)
        if added is None:
            return bias
        return added if bias is None else bias + added

    def _by_best_kernel(
        self, arrays: tuple[Queries, Keys, Keys], mask: Mask, key: DropoutKey, terms: dict[str, Any]
    ) -> Queries:
        """Attend by the fastest kernel that can follow this mask, variant and bias's `terms`."""
        config = self.config
        length = arrays[0].shape[1]
        bias = terms["bias"]
        attend = partial(self._attend_with_bias, **terms)
        if config.attention_kernel == "plain":
            # ONNX's softmax takes no mask, so the mask goes into the bias.
            visible = _dense(mask)
            if visible is not None:
                hiding = jnp.where(visible[..., None, :, :], 0.0, HIDDEN)
                bias = hiding if bias is None else bias + hiding
            return attend(*arrays, None, bias=bias, key=key)
        if bias is not None or not isinstance(mask, MaskSpec):
            return attend(*arrays, _dense(mask), key=key)
        has_score_bias = type(self).score_bias is not Attention.score_bias
        if mask.is_whole_row and not has_score_bias:
            kernel = config.attention_kernel if can_be_fused(type(self)) else "blockwise"
            layout: Any = {"packed": config.packed, "most_texts": config.most_texts}
            needs_mask = way_of(kernel, mask.causal, mask.window, **layout) == "mask"
            if needs_mask and blockwise.is_narrow(mask.window, length):
                return blockwise.windowed_attention(attend, *arrays, mask, key=key)
            if kernel != "blockwise":
                is_cross = length != arrays[1].shape[1]
                kernel = trusted_kernel(config, mask_name(mask.causal, mask.window, is_cross))
            if kernel != "blockwise":
                return fused_attention(kernel, *arrays, mask, heads=config.heads, **layout)
        if length > LONGEST_PLAIN and self._sows(arrays, mask, key=key, **terms):
            return attend(*arrays, mask.dense(), key=key)
        # Only a variant's bias needs the positions, and with them each block gets all the keys.
        by_query: Any = {"positions": terms["positions"]} if has_score_bias else {}
        return blockwise.blockwise_attention(attend, *arrays, mask, key=key, **by_query)

    def _attend_with_bias(self, *operands: Any, key: DropoutKey, **terms: Any) -> Queries:
        return self.attend(*operands, bias=self._whole_bias(**terms), key=key)

    def _sows(self, arrays: tuple[Array, ...], mask: MaskSpec, **options: Any) -> bool:
        """Say whether a variant sows a value as it attends, which no loop could pass out."""

        def sown() -> Any:
            return with_sown(nnx.clone(self)._attend_with_bias, *arrays, mask.dense(), **options)[1]

        return not can_be_fused(type(self)) and bool(jax.eval_shape(sown))

    def _scores(self, queries: Queries, keys: Keys, bias: Scores | None) -> Scores:
        by_head = ops.split_heads(queries, self.config.heads)
        scores = ops.scaled_dot_scores(by_head, self._for_each_head(keys))
        return scores if bias is None else scores + bias

    def _weights(
        self, queries: Queries, keys: Keys, mask: Mask, bias: Scores | None, key: DropoutKey
    ) -> Scores:
        """Return the attention weights, as a mix of one-hot values, which suits any variant."""
        one_hot = jnp.tile(jnp.eye(keys.shape[-2]), (*keys.shape[:-2], 1, self.config.key_heads))
        weights = self.attend(queries, keys, one_hot, _dense(mask), bias=bias, key=key)
        return ops.split_heads(weights, self.config.heads)

    def _mixed(self, weights: Scores, values: Keys, mask: Mask) -> Queries:
        """Mix the values by edited weights, which still reach no key that the mask hides."""
        visible = _dense(mask)
        weights = weights if visible is None else weights * visible[..., None, :, :]
        return ops.join_heads(weights @ self._for_each_head(values)).astype(values.dtype)

    def _for_each_head(self, x: Keys) -> Float[Array, "*batch heads key head_width"]:
        group = self.config.heads // self.config.key_heads
        return ops.split_heads(x, self.config.key_heads).repeat(group, axis=-3)


def check_stands_alone(config: TransformerConfig, bias: Bias | None) -> None:
    """Refuse a config that only a whole stack can follow."""
    if config.layer_types or config.local_rotary_base or config.rotary_layers:
        raise NlmError(
            "The config's layers differ, and one layer alone does not know which it is.\n"
            "Build it from config.of_layer(index), or use a Stack."
        )
    if config.has_relative_positions and bias is None:
        raise NlmError(
            f"The table of {config.positions} positions belongs to a Stack.\n"
            "Use one, or pass this layer a bias."
        )


def can_be_fused(kind: Any) -> bool:
    """Say whether a class changes only the queries and keys, as a fused kernel needs."""
    return kind.attend is Attention.attend and kind.score_bias is Attention.score_bias


def _dense(mask: Mask) -> Visible | None:
    return mask.dense() if isinstance(mask, MaskSpec) else mask
