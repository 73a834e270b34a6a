import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from nlm_jax import NlmError, layers, ops
from nlm_jax.models import Encoder, TransformerConfig

BERT = TransformerConfig(
    vocab_size=20, layers=2, width=16, heads=2, feed_forward_width=32, max_positions=40
)
MODERN = dataclasses.replace(
    BERT, norm="rms", norm_first=True, positions="sinusoidal", token_types=0, embedding_norm=False
)


def make(config):
    return Encoder(config, rngs=nnx.Rngs(0))


def random_ids(*shape):
    return jnp.asarray(np.random.default_rng(0).integers(0, 20, shape))


def test_the_default_config_has_the_parameters_of_bert_base():
    shapes = nnx.eval_shape(lambda: Encoder(TransformerConfig(), rngs=nnx.Rngs(0)))
    count = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(shapes)))
    assert count == 109_482_240 - 768 * 769  # Transformers' BertModel, less its pooler


@pytest.mark.parametrize("config", [BERT, MODERN])
def test_a_text_has_the_same_vectors_alone_padded_and_packed(config):
    encoder, ids = make(config), random_ids(1, 10)
    packed = encoder(ids, jnp.array([[1, 1, 1, 2, 2, 2, 2, 2, 0, 0]]))
    assert_allclose(packed[:, :3], encoder(ids[:, :3]), atol=1e-5)
    assert_allclose(packed[:, 3:8], encoder(ids[:, 3:8]), atol=1e-5)


@pytest.mark.parametrize("config", [BERT, MODERN])
@pytest.mark.parametrize("rows", [1, 8])  # too few tokens to split the last block off, and enough
def test_reading_some_tokens_gives_their_vectors_in_the_full_pass(config, rows):
    encoder, ids = make(config), random_ids(rows, 40)
    segments = jnp.tile(jnp.repeat(jnp.array([1, 2]), 20), (rows, 1))
    found = encoder(ids, segments, read=jnp.tile(jnp.array([0, 20]), (rows, 1)))
    assert_allclose(found, encoder(ids, segments)[:, [0, 20]], atol=1e-5)


def test_a_pre_norm_block_is_its_equations():
    block, x = make(MODERN).stack.block(1), jax.random.normal(jax.random.key(0), (1, 5, 16))
    normed = block.attention_norm(x)
    middle = x + block.attention(normed, normed)
    expected = middle + block.feed_forward(block.feed_forward_norm(middle))
    assert_allclose(block(x, jnp.ones((1, 5), int)), expected, atol=1e-5)


def test_a_block_permutes_its_outputs_with_its_inputs_and_the_encoder_does_not():
    encoder, ids, order = make(BERT), jnp.array([[3, 4, 5]]), jnp.array([2, 0, 1])
    block, x = encoder.stack.block(0), ops.embed(encoder.embeddings.tokens[...], ids)
    ones = jnp.ones_like(ids)
    assert_allclose(block(x[:, order], ones), block(x, ones)[:, order], atol=1e-5)
    assert not np.allclose(encoder(ids[:, order]), encoder(ids)[:, order], atol=1e-2)


def test_each_layer_starts_from_its_own_weights():
    kernels = layers.Stack(BERT, rngs=nnx.Rngs(0)).blocks.attention.query.kernel[...]
    assert not np.allclose(kernels[0], kernels[1])


def test_dropout_follows_the_key_and_differs_between_rows():
    encoder, ids = make(BERT), jnp.tile(random_ids(1, 6), (2, 1))
    first, again, other = (encoder(ids, key=jax.random.key(seed)) for seed in (0, 0, 1))
    assert (first == again).all()
    assert not np.allclose(first, other)
    assert not np.allclose(first[0], first[1])


def test_a_position_beyond_the_table_is_refused():
    with pytest.raises(NlmError, match="outside a table of 40"):
        make(BERT)(random_ids(1, 41))


def test_the_program_does_not_grow_with_depth():
    def size(depth):
        config = dataclasses.replace(BERT, layers=depth)
        graph, state = nnx.split(nnx.eval_shape(lambda: Encoder(config, rngs=nnx.Rngs(0))))
        run = jax.jit(lambda state: nnx.merge(graph, state)(random_ids(1, 8)))
        return run.lower(state).as_text().count("\n")

    assert size(3) == size(24)


def test_each_value_of_rematerialize_stores_less_than_the_last():
    def stored(value):
        encoder, ids = make(dataclasses.replace(BERT, rematerialize=value)), jnp.ones((64, 8), int)
        backward = jax.eval_shape(lambda encoder: jax.vjp(lambda e: e(ids), encoder)[1], encoder)
        return sum(array.size for array in jax.tree.leaves(backward))

    assert stored(False) > stored("cheap") > stored(True)


def test_local_and_global_layers_need_memory_linear_in_length():
    sizes = {"vocab_size": 9, "layers": 3, "width": 16, "heads": 2, "feed_forward_width": 16}
    config = TransformerConfig(
        **sizes, positions="rotary", window=65, layer_types=("global", "local", "local")
    )
    encoder = Encoder(config, rngs=nnx.Rngs(0))
    programs = (jax.jit(encoder).lower(np.ones((1, length), np.int32)) for length in (2048, 8192))
    short, long = (program.compile().memory_analysis().temp_size_in_bytes for program in programs)
    assert long < 4.5 * short
