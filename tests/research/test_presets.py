"""The presets after ModernBERT and T5, span corruption, and the parts of a modern GPT."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import nnx
from numpy.testing import assert_allclose

import nlm_jax
from nlm_jax import ops
from nlm_jax.config.presets import PRESETS
from nlm_jax.hub.model_config import FolderConfig
from nlm_jax.models import Decoder, EncoderDecoder, MaskedLanguageModel, next_token_loss
from nlm_jax.parameters import count_parameters
from nlm_jax.tasks.denoise.corruption import Corruption
from tests import helpers
from tests.hub import peers

T5S = Corruption(0.15, tuple(range(1000, 1100)), start_id=0, end_id=1)
IDS = np.random.default_rng(0).integers(1, 12, (2, 9))


def test_span_corruption_has_the_lengths_of_t5s_paper_and_loses_no_token():
    # T5's own code takes 568 tokens for a source of 512, and gives a target of 114.
    assert T5S.longest_text(512) == 568
    assert T5S.lengths(np.array([568])).tolist() == [[512, 114]]
    generator = np.random.RandomState(0)
    short = (T5S.draw(np.arange(2, 12), generator)[0].tolist() for _ in range(100))
    assert {source.index(1000) for source in short} == {*range(9)}  # A lone span may be anywhere.
    for size in (*range(2, 40), 568):
        for corruption in T5S, dataclasses.replace(T5S, share=0.9):
            ids = np.arange(2, size + 2)
            source, target = (side.tolist() for side in corruption.draw(ids, generator))
            assert [len(source), len(target) - 1] == corruption.lengths(np.array(size)).tolist()
            spans = {}
            for token in target[1:-1]:
                if token >= 1000:
                    span = spans[token] = []
                else:
                    span.append(token)
            assert [*spans] == list(range(1000, 1000 + len(spans))) and all(spans.values())
            assert [t for token in source[:-1] for t in spans.get(token, [token])] == ids.tolist()


@pytest.mark.parametrize(
    ("name", "kind", "model_type", "published"),
    [
        ("modernbert-149m", MaskedLanguageModel, "modernbert", 149_655_232),
        ("t5-77m", EncoderDecoder, "t5", 76_961_152),
    ],
)
def test_a_preset_has_the_size_of_its_published_model(name, kind, model_type, published):
    is_t5 = kind is EncoderDecoder
    config = dataclasses.replace(PRESETS[name], vocab_size=32_128 if is_t5 else 50_368)
    options = {} if is_t5 else {"next_sentence": False}
    module = nnx.eval_shape(lambda: kind(config, **options, rngs=nnx.Rngs(0)))
    unused = 0 if is_t5 else config.width  # the norm that the first block skips
    assert count_parameters(module) - unused == published
    stated = FolderConfig.describing(config, "encoder-decoder" if is_t5 else "encoder")
    assert stated.values["model_type"] == model_type


@pytest.mark.peer
@pytest.mark.parametrize(("task", "kind"), [("mlm", "modernbert"), ("denoise", "t5")])
def test_a_preset_learns_and_transformers_opens_it_as_its_own(task, kind, tmp_path):
    import torch
    import transformers

    data = tmp_path / "story.txt"
    data.write_text("the quick brown fox jumps over a lazy dog. " * 300)
    settings = helpers.SMALL | {"train.steps": 150, "train.batch_size": 8, "data.max_length": 24}
    settings |= {"model.layers": 2, "train.eval_every": 150}
    model = nlm_jax.train(
        task, model=f"{kind}-tiny", data=data, out=tmp_path / "a", settings=settings
    )
    assert model.task == task and model.results["loss"] < model.results["baseline"]["loss"] / 2
    assert model.evaluate(data)["loss"] < model.results["baseline"]["loss"] / 2
    folder = tmp_path / "a/model"
    assert json.loads((folder / "config.json").read_text())["model_type"] == kind
    theirs, tokenizer = (
        peers.opened(kind, folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    text = f"the quick brown {'[MASK]' if task == 'mlm' else '<extra_id_0>'} jumps over a lazy dog."
    ids = tokenizer.encode(text)
    assert ids == model.tokenizer.encode(text)
    with torch.no_grad():
        if task == "mlm":
            logits = theirs(torch.tensor([ids])).logits[0, ids.index(model.tokenizer.mask_id)]
            best = model(text)["fills"][0][0]["score"]
            assert best == pytest.approx(float(logits.softmax(-1).max()), abs=1e-4)
        else:
            labels = torch.tensor([tokenizer.encode("<extra_id_0> fox")])
            loss = theirs(torch.tensor([ids]), labels=labels).loss * labels.shape[1]
            assert model.score(text, "<extra_id_0> fox") == pytest.approx(-float(loss), abs=1e-3)
            assert model(text)["text"].startswith("<extra_id_0>")


def test_squared_relu_the_cap_and_z_loss_follow_their_equations():
    x = np.linspace(-40, 40, 12, dtype=np.float32).reshape(3, 4)
    assert_allclose(ops.relu2(x), np.maximum(x, 0) ** 2)
    assert_allclose(ops.soft_cap(x, 15), 15 * np.tanh(x / 15), rtol=1e-5)
    assert_allclose(ops.z_loss(x), scipy.special.logsumexp(x, -1) ** 2, rtol=1e-5)


def test_the_chunked_loss_has_the_cap_and_only_the_gradient_of_z_loss():
    config = dataclasses.replace(helpers.SHAPES["llama"], logit_cap=0.5, z_loss=0.1)
    module = helpers.randomised(lambda rngs: Decoder(config, rngs=rngs))
    batch = {"inputs": {"ids": IDS[:, :-1]}, "targets": IDS[:, 1:]}

    def plain(module):
        logits = module(IDS[:, :-1])
        loss = -jnp.take_along_axis(jax.nn.log_softmax(logits), IDS[:, 1:, None], -1).sum()
        return loss + 0.1 * jnp.square(jax.nn.logsumexp(logits, -1)).sum(), (loss, logits)

    expected, (loss, logits) = nnx.jit(nnx.grad(plain, has_aux=True))(module)
    value, found = nnx.jit(nnx.value_and_grad(lambda m: next_token_loss(m, batch)[0]))(module)
    assert 0.49 < np.abs(logits).max() <= 0.5 and value == pytest.approx(float(loss), rel=1e-5)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), found, expected)


def test_with_zero_projections_a_new_block_passes_its_input_on():
    config = dataclasses.replace(helpers.SHAPES["llama"], zero_projections=True)
    module = Decoder(config, rngs=nnx.Rngs(0))
    seen = nlm_jax.capture(module, "residual", "residual_in")(IDS)[1]
    assert seen["residual"].any() and (seen["residual"] == seen["residual_in"]).all()
