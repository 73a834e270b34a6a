"""The attention that the viewer is given, beside Transformers'."""

import pytest
from numpy.testing import assert_allclose

import nlm_jax
from tests import helpers
from tests.hub.test_generative_parity import write_random

TEXT, OTHER = "the film was very dull and the plot was poor", "it is a great book"


def assert_same(ours, theirs):
    assert_allclose(ours.weights, [layer[0].detach() for layer in theirs], atol=2e-4)


def peer(kind, folder):
    import transformers

    return getattr(transformers, kind).from_pretrained(folder, attn_implementation="eager")


@pytest.mark.peer
def test_an_encoders_weights_on_a_pair(tiny_bert):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_bert)
    inputs = tokenizer(TEXT, OTHER, return_tensors="pt")
    theirs = peer("AutoModel", tiny_bert)(**inputs, output_attentions=True)
    assert_same(nlm_jax.load(tiny_bert).attention(TEXT, OTHER).maps["encoder"], theirs.attentions)


@pytest.mark.peer
def test_a_decoders_weights_with_shared_keys_a_window_and_rotary_positions(tmp_path):
    import torch

    model = nlm_jax.load(write_random("mistral", tmp_path))
    ids = torch.tensor([model.tokenizer.encode(TEXT)])
    theirs = peer("AutoModelForCausalLM", tmp_path)(ids, output_attentions=True)
    assert_same(model.attention(TEXT).maps["decoder"], theirs.attentions)


@pytest.mark.peer
def test_a_translators_three_kinds_of_weights(tmp_path):
    import torch

    model = nlm_jax.load(write_random("t5", tmp_path))
    ids, labels = (torch.tensor([model.tokenizer.encode(text)]) for text in (TEXT, OTHER))
    theirs = peer("AutoModelForSeq2SeqLM", tmp_path)(ids, labels=labels, output_attentions=True)
    maps = model.attention(TEXT, OTHER).maps
    for kind in ("encoder", "decoder", "cross"):
        assert_same(maps[kind], theirs[f"{kind}_attentions"])


def test_a_long_text_and_another_kind_of_file_are_refused(tiny_bert, tmp_path):
    result = helpers.nlm("attention", tiny_bert, "a " * 40, "--out", tmp_path / "x.html")
    assert (result.exit_code, "has 42 tokens" in result.stderr) == (2, True)
    assert "1 to 32" in result.stderr
    assert helpers.nlm("attention", tiny_bert, "a", "--out", tmp_path / "x.csv").exit_code == 2
    assert not any(tmp_path.iterdir())
