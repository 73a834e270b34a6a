"""Capturing and replacing activations, beside PyTorch's hooks and beside edited weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import nlm_jax
from nlm_jax import NlmError, capture, edit
from tests import helpers
from tests.hub import peers

IDS, OTHER = np.array([[3, 5, 7, 2, 9, 4]]), np.array([[3, 8, 7, 2, 1, 4]])
ONE_DEVICE = {"mesh.data": 1, "decode.max_new_tokens": 6}


def close(one, other):
    assert_allclose(one, other, atol=1e-4, rtol=1e-4)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("site", "only", "part", "span"),
    [
        ("heads", {"head": 1}, "self_attn.o_proj", "head"),
        ("feed_forward", {"neuron": range(2, 7)}, "mlp.down_proj", slice(2, 7)),
        ("residual_in", {}, "", slice(None)),
    ],
)
def test_an_activation_and_its_edit_are_what_a_pytorch_hook_gives(tmp_path, site, only, part, span):
    import torch

    folder = peers.write_folder("llama", tmp_path)
    ours, theirs, seen = (
        nlm_jax.load(folder, settings=ONE_DEVICE).module,
        peers.opened("llama", folder),
        [],
    )
    width = ours.config.query_width // ours.config.heads
    span = slice(width, 2 * width) if span == "head" else span

    def halve(_, inputs):
        seen.append(inputs[0].clone())
        x = inputs[0].clone()
        x[:, 2, span] /= 2
        return (x, *inputs[1:])

    theirs.model.layers[1].get_submodule(part).register_forward_pre_hook(halve)
    with torch.no_grad():
        expected = theirs(torch.tensor(IDS)).logits
    found = jax.jit(capture(ours, site))(IDS)[1][site]
    close(found[1].reshape(seen[0].shape), seen[0])
    edited = edit(ours, site, lambda x: x / 2, layer=1, position=2, **only)
    close(helpers.run(edited, IDS), expected)
    assert np.abs(helpers.run(ours, IDS) - expected.numpy()).max() > 1e-2


@pytest.mark.parametrize("shape", ["llama", "local and global"])
def test_patching_one_layer_and_position_at_a_time_is_one_program(shape):
    model = helpers.random_model(shape)
    clean, found = jax.jit(capture(model, "residual"))(IDS)

    def patched(layer, position):
        return edit(model, "residual", found["residual"], layer=layer, position=position)(OTHER)

    grid = jax.jit(jax.vmap(jax.vmap(patched, (None, 0)), (0, None)))(jnp.arange(2), jnp.arange(6))
    corrupt = helpers.run(model, OTHER)
    for position in range(6):  # The last layer's stream at a position makes only its logits.
        close(grid[1, position], corrupt.at[:, position].set(clean[:, position]))
    close(grid[0, 0], corrupt)
    close(helpers.run(edit(model, "residual", found["residual"][0], layer=0), OTHER), clean)


def test_weights_times_values_are_the_heads_and_edited_weights_see_no_future():
    model = helpers.random_model("llama")
    sites = "attention_weights", "values", "heads"
    weights, values, heads = map(jax.jit(capture(model, *sites))(IDS)[1].get, sites)
    close(np.einsum("lbhqk,lbkhw->lbqhw", weights, values.repeat(2, axis=3)), heads)
    close(helpers.run(edit(model, "attention_weights", weights), IDS), helpers.run(model, IDS))
    summing = edit(model, "attention_weights", 1.0, layer=0, head=3)
    close(
        jax.jit(capture(summing, "heads"))(IDS)[1]["heads"][0, 0, :, 3],
        values[0, 0, :, 1].cumsum(0),
    )


def test_the_gradient_of_a_sites_scale_is_its_finite_difference():
    plain = helpers.random_model("gpt2")

    def logit(scale):
        model = edit(plain, "heads", lambda x: scale * x, layer=-1, head=0)
        return model(IDS)[0, -1, 3]

    step = (jax.jit(logit)(1.01) - jax.jit(logit)(0.99)) / 0.02
    assert jax.jit(jax.grad(logit))(1.0) == pytest.approx(float(step), rel=0.02)


def without_head(model, name, head):
    """Zero a head in each layer, through its rows of the output projection."""
    module = nnx.clone(model.module)
    stack = getattr(module, "decoder", None) or getattr(module, "encoder", module).stack
    kernel, width = (
        getattr(stack.blocks, name).output.kernel,
        stack.config.query_width // stack.config.heads,
    )
    kernel[...] = kernel[...].at[:, head * width : (head + 1) * width].set(0)
    return model.with_module(module)


def test_an_edited_classifier_predicts_and_embeds_with_its_edits(trained, tmp_path):
    model, texts = (
        nlm_jax.load(trained, settings=ONE_DEVICE),
        [text for text, _ in helpers.reviews(60)],
    )
    edited, expected = model.edit("heads", 0, head=1), without_head(model, "attention", 1)

    def outputs(one):
        return np.c_[np.log([p["scores"]["positive"] for p in one(texts)]), one.embed(texts)]

    close(outputs(edited), outputs(expected))
    assert np.abs(outputs(edited) - outputs(model)).max() > 1e-2
    # Texts are packed into rows, and each must get the patch at its own positions.
    patched = model.edit(
        "residual_in", model.activations("a great film", "residual_in")["residual_in"], layer=0
    )
    close(patched.embed(["a dull plot"] * 9), [model.embed("a great film")] * 9)
    with pytest.raises(NlmError, match="cannot hold edits"):
        edited.save(tmp_path / "edited")


@pytest.mark.peer
@pytest.mark.parametrize(
    ("kind", "site", "layer"),
    [("llama", "heads", "attention"), ("t5", "decoder.cross_heads", "cross_attention")],
)
@pytest.mark.parametrize("beams", [1, 3])
def test_an_edited_model_writes_with_its_edits(tmp_path, kind, site, layer, beams):
    model = nlm_jax.load(
        peers.write_folder(kind, tmp_path), settings=ONE_DEVICE | {"decode.beams": beams}
    )
    prompts = [text for text, _ in helpers.reviews(4)]
    assert (
        model.edit(site, 0, head=0)(prompts)
        == without_head(model, layer, 0)(prompts)
        != model(prompts)
    )


@pytest.mark.peer
def test_an_edit_at_a_position_holds_with_a_cache_and_a_changed_weight_holds_at_once(tmp_path):
    model = nlm_jax.load(peers.write_folder("gpt2", tmp_path), settings=ONE_DEVICE)
    ids = model.tokenizer.encode("a fine film")
    start, vector = len(ids), np.linspace(-30, 30, model.module.config.width)
    edited = model.edit("residual_in", vector, layer=1, position=[0, start + 1])
    for _ in range(4):
        ids.append(int(helpers.run(edited.module, np.array([ids]))[0, -1].argmax()))
    brief = {"decode.max_new_tokens": 4}
    text = edited("a fine film", settings=brief)["text"]
    assert (
        text
        == model.tokenizer.generated_text(ids[start:])
        != model("a fine film", settings=brief)["text"]
    )

    expected = model.edit("feed_forward", 0)("a fine film")
    model.module.stack.blocks.feed_forward.down.kernel[...] *= 0
    assert model("a fine film") == expected


@pytest.mark.parametrize(
    ("shape", "site", "value", "only", "message"),
    [
        ("gpt2", "residal", 0, {}, "Did you mean residual"),
        ("gpt2", "cross_heads", 0, {}, "has no cross_heads"),
        ("gpt2", "residual", 0, {"head": 0}, "no axis for a head"),
        ("gpt2", "heads", 0, {"layer": 2}, "from 0 to 1"),
        ("gpt2", "heads", 0, {"position": -1}, "from the start"),
        ("gpt2", "residual", np.ones(5), {}, "does not fit residual"),
        ("t5", "residual", 0, {}, "encoder.residual or decoder.residual"),
    ],
)
def test_an_edit_that_would_do_nothing_is_refused(shape, site, value, only, message):
    with pytest.raises(NlmError, match=message):
        jax.eval_shape(edit(helpers.random_model(shape), site, value, **only), IDS)
