"""The recurrent models, by their properties and against a loop in NumPy."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from nlm_jax.models import BiLMConfig, Elmo, Seq2Seq, Seq2SeqConfig
from tests import helpers

BASE = Seq2SeqConfig(vocab_size=12, width=8, max_positions=6, start_id=1)
CHANGES = {
    "none": {"attention": "none", "bidirectional": False, "cell": "lstm", "layers": 2},
    "bahdanau": {},
    "luong": {"attention": "luong", "score": "general", "cell": "lstm", "layers": 2},
    "location": {"attention": "luong", "score": "location"},
}
SOURCE, TARGET = np.array([[5, 6, 7, 3]]), np.array([[1, 8, 9]])


def translator(**changes):
    return helpers.randomised(lambda rngs: Seq2Seq(dataclasses.replace(BASE, **changes), rngs=rngs))


@pytest.mark.parametrize("kind", CHANGES)
def test_packing_and_stepping_give_the_logits_of_a_pair_alone(kind):
    model = translator(**CHANGES[kind])
    alone = helpers.run(model, SOURCE, TARGET)[0]
    rows = [[4, 3, 5, 6, 7, 3, 0], [1, 2, 1, 8, 9, 0], [1, 1, 2, 2, 2, 2, 0], [1, 1, 2, 2, 2, 0]]
    packed = helpers.run(model, *(np.array([row]) for row in rows))
    assert_allclose(packed[0, 2:5], alone, atol=1e-5)

    padded = np.array([[0, 0, 5, 6, 7, 3]])
    _, state, source = nnx.jit(Seq2Seq.start)(model, padded, np.sign(padded), 3)
    for token, expected in zip(TARGET.T, alone, strict=True):
        logits, state = nnx.jit(Seq2Seq.step)(model, token, state, source)
        assert_allclose(logits[0], expected, atol=1e-5)


@pytest.mark.parametrize("attention", ["bahdanau", "luong"])
def test_the_decoder_is_its_papers_equations(attention):
    model = translator(attention=attention, score="dot", cell="plain", bidirectional=False)
    p = {name: np.asarray(a) for name, a in helpers.split_parameters(model)[1].items()}

    def dense(name, x):
        return x @ p[f"{name}.kernel"] + p.get(f"{name}.bias", 0)

    def cell(name, token, h, more=0):
        x = p["embeddings.tokens"][token] * 8**0.5
        return np.tanh(dense(f"{name}.drive", x) + h @ p[f"{name}.kernel"] + more)

    def attend(h):
        weights = np.exp(states @ h) / np.exp(states @ h).sum()
        return weights, weights @ states

    states = [np.zeros(8)]
    for token in SOURCE[0]:
        states.append(cell("encoder.cells.forward0", token, states[-1]))
    states = np.array(states[1:])
    h, output = np.tanh(dense("bridge", states[-1])), np.zeros(8)
    logits = helpers.run(model, SOURCE, TARGET)[0]
    alignments = nnx.jit(Seq2Seq.alignments)(model, SOURCE, TARGET)[0]
    for t, token in enumerate(TARGET[0]):
        if attention == "bahdanau":
            weights, context = attend(h)
            h = cell("decoder.forward0", token, h, dense("feed", context))
        else:
            h = cell("decoder.forward0", token, h, dense("feed", output))
            weights, context = attend(h)
        output = np.tanh(dense("output", np.r_[h, context]))
        assert_allclose(alignments[t], weights, atol=1e-5)
        assert_allclose(logits[t], p["embeddings.tokens"] @ output, atol=1e-5)


def test_each_half_of_elmo_sees_only_its_own_side_and_the_mix_weighs_the_layers():
    model = helpers.randomised(lambda rngs: Elmo(BiLMConfig(vocab_size=12, width=8), rngs=rngs))
    ids = np.array([[4, 5, 6, 7, 8], [4, 5, 9, 7, 8]])
    layers = np.array(nnx.jit(Elmo.layers)(model, ids, np.ones_like(ids)))
    changed = np.abs(layers[-1, 0] - layers[-1, 1]).reshape(5, 2, 4).max(-1) > 1e-6
    assert changed.T.tolist() == [
        [False, False, True, True, True],
        [True, True, True, False, False],
    ]
    weights = np.asarray(jax.nn.softmax(model.mix.bias[...]) * model.mix.scale[...])
    assert_allclose(helpers.run(model, ids), np.tensordot(weights, layers, 1), atol=1e-5)


@pytest.mark.parametrize("changes", [*CHANGES.values(), {"cell": "plain"}])
def test_bfloat16_gives_about_float32s_logits_whole_and_by_steps(changes):
    expected = helpers.run(translator(**changes), SOURCE, TARGET)[0]
    model = translator(**changes, precision="bfloat16")
    _, state, source = nnx.jit(Seq2Seq.start)(model, SOURCE, np.sign(SOURCE), 3)
    first, after = nnx.jit(Seq2Seq.step)(model, TARGET[:, 0], state, source)
    tolerance = 0.05 * np.abs(expected).max()
    assert_allclose(helpers.run(model, SOURCE, TARGET)[0], expected, atol=tolerance)
    assert_allclose(first[0], expected[0], atol=tolerance)
    assert {str(array.dtype) for array in jax.tree.leaves((state, after))} == {"float32"}
