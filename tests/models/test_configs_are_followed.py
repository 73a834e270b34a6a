"""A layer follows its config, or refuses it."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import nlm_jax
from nlm_jax import NlmError, layers, ops
from nlm_jax.layers.stack import configured
from nlm_jax.models import PRESETS, Decoder, Encoder, TransformerConfig
from tests import helpers

SMALL = TransformerConfig(vocab_size=12, layers=2, width=8, heads=2, feed_forward_width=12)
X = np.random.RandomState(0).normal(size=(1, 6, 8)).astype(np.float32)
IDS = np.arange(6)[None]


@pytest.mark.parametrize(
    ("field", "value", "advice"),
    [("positions", "rope", "rotary"), ("norm", "layernorm", "layer"), ("causal", "no", "False")],
)
def test_a_config_refuses_a_value_that_it_does_not_know(field, value, advice):
    with pytest.raises(NlmError, match=f"{field} is '{value}'.*{advice}"):
        TransformerConfig(**{field: value})


def test_attention_alone_is_causal_local_and_rotary_as_its_config_says():
    config = replace(SMALL, causal=True, window=3, positions="rotary")
    attention = layers.Attention(config, rngs=nnx.Rngs(0))
    behind = np.arange(6)[:, None] - np.arange(6)
    q, k = (attention.apply_rope(project(X), IDS) for project in (attention.query, attention.key))
    mixed = ops.multi_head_attention(
        q, k, attention.value(X), (behind >= 0) & (behind < 3), heads=2
    )
    for found in (attention(X, X), helpers.run(attention, X, X, np.ones((6, 6), bool))):
        assert_allclose(found, attention.output(mixed), atol=1e-6)


@pytest.mark.parametrize(
    "changes", [{"positions": "relative"}, {"window": 2, "layer_types": ("local", "global")}]
)
def test_a_block_alone_refuses_what_only_a_stack_can_follow(changes):
    with pytest.raises(NlmError, match="Stack"):
        layers.Block(replace(SMALL, **changes), rngs=nnx.Rngs(0))(X, jnp.ones((1, 6), int))


def test_a_module_is_configured_as_a_copy_that_shares_its_parameters():
    encoder = Encoder(SMALL, rngs=nnx.Rngs(0))
    copy = configured(encoder, precision="bfloat16")
    ours, theirs = encoder.stack.blocks.attention, copy.stack.blocks.attention
    assert (ours.config, ours.query.precision) == (SMALL, "float32")
    assert theirs.config.precision == theirs.query.precision == "bfloat16"
    assert theirs.query.kernel is ours.query.kernel


@pytest.mark.parametrize("changes", [{}, {"causal": True, "window": 3, "key_value_heads": 1}])
def test_the_plain_kernel_gives_what_the_usual_one_does(changes):
    stack = layers.Stack(replace(SMALL, **changes), rngs=nnx.Rngs(0))
    segments = np.array([[1, 1, 1, 1, 2, 0]])
    plain = helpers.run(configured(stack, attention_kernel="plain"), X, segments)
    assert_allclose(plain[:, :5], helpers.run(stack, X, segments)[:, :5], atol=1e-5)


def test_an_encoder_refuses_a_causal_config():
    with pytest.raises(NlmError, match="causal"):
        Encoder(PRESETS["llama-tiny"], rngs=nnx.Rngs(0))


def test_no_dropout_means_none_in_attention_either_unless_that_is_set():
    encoder = Encoder(replace(SMALL, dropout=0.0), rngs=nnx.Rngs(0))
    assert_allclose(encoder(IDS, key=jax.random.key(0)), encoder(IDS), atol=1e-6)
    assert replace(TransformerConfig(attention_dropout=0.1), dropout=0.0).attention_dropout == 0.1


def test_a_label_that_is_no_class_is_never_scored_as_one():
    logits = np.random.RandomState(0).normal(size=(3, 200))
    found = jax.jit(ops.cross_entropy)(logits, np.array([7, -100, -1]))
    expected = optax.softmax_cross_entropy_with_integer_labels(logits[0], np.array(7))
    assert_allclose(found, [expected, 0, np.nan], rtol=1e-5)
    with pytest.raises(NlmError, match="200 is not one of 200 classes"):
        ops.cross_entropy(logits, np.array([7, 8, 200]))


class Shifted(layers.FeedForward):
    def __call__(self, x, positions=None):
        return super().__call__(x + jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1])


class Centred(layers.FeedForward):
    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        self.ahead = nnx.Param(jnp.zeros(config.width))

    def __call__(self, x, positions=None):
        return super().__call__(x + self.ahead[...] * jnp.roll(x, -1, axis=1))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["lm", "translate"])
def test_a_layer_that_mixes_tokens_generates_from_the_function_that_it_trained(task, tmp_path):
    rows = [{"text": text, "target": text} for text, _ in helpers.reviews(40)]
    settings = helpers.SMALL | {"train.steps": 30, "tokenizer.name": "word", "data.eval_share": 0}
    options = {"data": rows, "settings": settings | {"data.max_length": 16}}
    with pytest.raises(NlmError, match="Centred, a token's logits depend on the tokens after it"):
        nlm_jax.train(task, out=tmp_path / "leak", feed_forward=Centred, **options)
    model = nlm_jax.train(task, out=tmp_path / "run", feed_forward=Shifted, **options)
    prompts, tokenizer = ["the film", "a book is very"], model.tokenizer
    written = model(prompts, settings={"decode.max_new_tokens": 5})
    for prompt, found in zip(prompts, written, strict=True):
        ids, new = tokenizer.encode(prompt), []
        while len(new) < 5 and tokenizer.end_id not in new:
            rows = [ids + new] if task == "lm" else [ids, [model.module.config.start_id, *new]]
            padded = [np.pad(row, (0, 12 - len(row)))[None] for row in rows]
            segments = [np.arange(12)[None] < len(row) for row in rows]
            logits = helpers.run(model.module, *padded, *(s.astype(int) for s in segments))
            new.append(int(logits[0, len(rows[-1]) - 1].argmax()))
        assert found["text"].split() == tokenizer.generated_text(new).split()


def test_fit_balances_experts_even_if_the_loss_passes_no_key():
    config, lines = replace(SMALL, experts=4, gated=True), []

    def loss(module, ids, key):
        return ops.cross_entropy(module(ids), ids).mean()

    module = Decoder(config, rngs=nnx.Rngs(0))
    nlm_jax.fit(module, loss, [IDS], steps=1, settings={"mesh.data": 1}, trackers=[lines.append])
    assert lines[0]["auxiliary_loss"] > 0
