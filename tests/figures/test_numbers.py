"""The numbers behind the figures that need no model, against the slides and NumPy."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from nlm_jax import NlmError, figure, load
from nlm_jax.figures.lectures.pretrained import _place
from tests import helpers


def numbers(name, **inputs):
    return figure(name, **inputs).numbers


def test_the_feed_forward_layer_is_the_slides():
    found = numbers("feed-forward")
    assert np.round(found["z"], 2).tolist() == [1.42, -0.19, -0.33]
    assert np.round(found["y"], 2).tolist() == [1.42, 0, 0]


def test_softmax_is_the_slides_but_for_its_slip():
    drawing = figure("softmax")
    found = {name: np.round(own, 3).tolist() for name, own in drawing.numbers.items()}
    assert found["softmax"] == [0.659, 0.242, 0.099]
    assert (found["l1"], found["min-sum"]) == ([0.645, 0.323, 0.032], [0.679, 0.321, 0])
    assert "0.243" in drawing.note
    flat = figure("softmax", z=[1000, 1000])
    assert (flat.numbers["softmax"], flat.numbers["min-sum"]) == ([0.5, 0.5], None)
    assert "0.243" not in flat.note


def test_bpe_gives_the_exercises_table_only_across_spaces():
    found = numbers("bpe-merges")
    merges = [(merge["token"], merge["count"]) for merge in found["across spaces"]]
    assert merges == [("aa", 6), ("aab", 3), ("aac", 3), ("aab ", 2)]
    assert found["within words"][:3] == found["across spaces"][:3]
    assert found["within words"][3]["token"] != "aab "


def test_bpe_takes_a_corpus(tmp_path):
    (corpus := tmp_path / "corpus.txt").write_text("xy xy xz\n" * 10)
    found = numbers("bpe-merges", data=corpus, merges=1)
    assert found["within words"] == [{"token": "xy", "count": 20}]


def test_self_attention_follows_the_formula():
    found = numbers("self-attention")
    q, k, v = (np.array(found["x"]) @ found["kernels"][name] for name in "QKV")
    exponentials = np.exp(q @ k.T / np.sqrt(3))
    assert_allclose(found["z"], exponentials / exponentials.sum(1, keepdims=True) @ v, atol=1e-5)


def test_masks_heads_and_norms_follow_their_formulas():
    masks, (row, column) = numbers("masks"), np.indices((5, 5))
    assert masks["causal"] == (column <= row).tolist()
    assert masks["window"] == (abs(column - row) < 2).tolist()
    assert masks["padding"][0] == [True] * 5 + [False] * 2
    heads = numbers("multi-head")
    assert_allclose(np.sum(heads["weights"], -1), np.ones((8, 2)), atol=1e-5)
    assert_allclose(heads["z"], np.array(heads["joined"]) @ heads["kernel"], atol=1e-5)
    x, y = map(np.array, numbers("layer-norm").values())
    assert_allclose(y, ((x.T - x.mean(1)) / x.std(1)).T, atol=1e-4)


def test_a_product_is_exact_or_refused():
    assert numbers("matrix-product")["c"] == [[2, 7], [10, -8]]
    with pytest.raises(NlmError, match="more digits than float32"):
        figure("matrix-product", a=[[12345, 6789]], b=[[4321], [9877]])


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "text", "word", "token"),
    [
        ("google-t5/t5-small", "I see an otter", "otter", "otte"),
        ("openai-community/gpt2", "Look:\nit  ran", "ran", "Ġran"),
        (helpers.MINILM, "我喜欢的日本", "日", "日"),
    ],
)
def test_a_word_is_found_by_its_place_in_the_text(name, text, word, token):
    model = load(name, settings={"mesh.data": 1})
    assert model.tokenizer.tokens(model.tokenizer.encode(text))[_place(model, text, word)] == token


def test_positions_start_at_zero_one_and_the_longest_wave_is_under_the_slides():
    assert numbers("embedding-plus-position")["positions"][0] == [0, 1, 0, 1, 0, 1]
    assert round(numbers("waves")["wavelengths_over_2_pi"]["510"]) == 9647


def test_only_positions_tell_the_two_orders_apart():
    found = numbers("word-order")
    assert found["without positions"]["largest_change"] < 1e-5
    assert found["with positions"]["largest_change"] > 0.5


def test_the_glue_averages_are_the_slides_but_for_elmos():
    averages = numbers("glue-table")["averages"].values()
    assert [round(average, 1) for average in averages] == [74.0, 70.9, 75.1, 79.6, 82.1]


def test_a_diagram_has_the_shapes_of_its_model(tiny_bert):
    assert "× 80" in helpers.texts_in(figure("decoder-only"))  # noqa: RUF001
    words = f"16 → {len(helpers.VOCABULARY)}"
    assert words in helpers.texts_in(figure("bert-pre-training", model=tiny_bert))


def test_a_users_own_result_takes_the_recorded_ones_place(tmp_path):
    rows = [{"examples": n, "start": "mine", "mean": 0.5 + n / 100} for n in (10, 20)]
    own = {"results": rows, "seeds": [0], "machine": {"cpu": "an abacus"}}
    (tmp_path / "labels-saved.json").write_text(json.dumps(own))
    drawing = figure("labels-saved", results=tmp_path)
    assert drawing.numbers["results"] == rows
    assert "an abacus" in drawing.note
    (tmp_path / "labels-saved.json").write_text("{}")
    with pytest.raises(NlmError, match="is not as its experiment records it"):
        figure("labels-saved", results=tmp_path)


def test_markup_stays_text_and_no_character_is_an_empty_box(tmp_path):
    words = ["</script>", "<b>", "$x$", "$\\frac$", "[/s]", "大型语言模型", "🤗❤️🍾🎉", "\U00013000"]
    drawing = figure("attention-step", text=" ".join(words))
    helpers.assert_legible(drawing)
    assert {*words[:6], "🤗❤🍾🎉", "<U+13000>"} <= {*helpers.texts_in(drawing)}
    result = helpers.nlm("figure", "softmax", "--set", "z=[/s]<b>", "--out", tmp_path)
    assert (result.exit_code, "[/s]<b>" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("sofmax", {}, "Did you mean softmax"),
        ("softmax", {"text": "a"}, "no use for text"),
        ("softmax", {"z": [1, float("nan")]}, "Give numbers"),
        ("matrix-product", {"a": [[1, 2]]}, "2 columns and b has 3 rows"),
        ("sinusoids", {"width": "0"}, "whole number from 1"),
        ("self-attention", {"text": "a " * 10}, "has 10 words"),
        ("self-attention", {"text": ["a", "b"]}, "takes one"),
        ("self-attention", {"text": " "}, "does not fit"),
        ("decoder-only", {"model": "bert-base"}, "another kind of model"),
    ],
)
def test_bad_input_is_refused(name, inputs, message):
    with pytest.raises(NlmError, match=message):
        figure(name, **inputs)
