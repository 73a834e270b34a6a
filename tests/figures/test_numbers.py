"""The numbers behind the figures that need no model, against the slides and NumPy."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tokenizers.pre_tokenizers import ByteLevel

from nlm_jax import NlmError, figure, load
from nlm_jax.figures.lectures.heads import output_kernel
from nlm_jax.figures.lectures.subjects import TIRED, place_of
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


def test_bpe_shows_all_of_a_typed_text():
    drawing = figure("bpe-merges", text="low " * 12 + "widest", merges=2)
    assert "d" in helpers.texts_in(drawing)


@pytest.mark.hub
def test_t5s_scores_are_its_products_plus_a_bias_for_distance():
    found = numbers("self-attention", model="google-t5/t5-small", text="The cat sat down")
    bias = np.array(found["scores"]) - np.array(found["q"]) @ np.transpose(found["k"])
    assert_allclose(bias[1:, 1:], bias[:-1, :-1], atol=1e-3)


def test_bpe_takes_a_corpus(tmp_path):
    (corpus := tmp_path / "corpus.txt").write_text("xy xy xz\n" * 10)
    found = numbers("bpe-merges", data=corpus, merges=1)
    assert found["within words"] == [{"token": "xy", "count": 20}]


def test_self_attention_follows_the_formula():
    roles, found = numbers("query-key-value", text=TIRED), numbers("self-attention", text=TIRED)
    q, k, v = (np.array(roles["x"]) @ roles["kernels"][name] for name in "QKV")
    exponentials = np.exp(q @ k.T / 2)
    assert_allclose(found["z"], exponentials / exponentials.sum(1, keepdims=True) @ v, atol=1e-5)
    assert found["tokens"][found["word"]] == "it"
    assert len({*map(tuple, roles["x"]), (0, 0, 0, 0)}) == len(TIRED.split()) + 1


def test_the_attention_figures_take_a_models_layer_and_head(tiny_bert):
    model, text = load(tiny_bert), "the film was great"
    weights = model.attention(text).maps["encoder"].weights
    found = numbers("self-attention", text=text, word="film", model=model, layer=2, head=2)
    assert_allclose(found["weights"], weights[1, 1], atol=1e-6)
    assert_allclose(found["z"], model.activations(text, "heads")["heads"][1, 0, :, 1], atol=1e-5)
    assert_allclose(
        numbers("multi-head", text=text, model=model, layer=2)["weights"], weights[1], atol=1e-6
    )
    (looks,) = numbers("coreference", text=text, word="film", model=model, layer=1, head=2)[
        "sentences"
    ]
    assert_allclose(looks["weights"], weights[0, 1, 2], atol=1e-6)
    with pytest.raises(NlmError, match=r"layer is 3\.\nGive one from 1 to 2"):
        figure("self-attention", text=text, model=model, layer=3)


def test_the_decoding_figures_take_a_language_model():
    model = load(Path(__file__).parents[1] / "released/format-1/decoder/model")
    text, keys = "and plot", {"decode.max_new_tokens": 3, "decode.temperature": 0}
    assert (
        numbers("inference-steps", model=model, text=text, steps=3)["translation"]
        == model(text, settings=keys)["text"].strip()
    )
    searched = numbers("beam-search", model=model, text=text, steps=3)["translation"]
    assert searched == model(text, settings=keys | {"decode.beams": 2})["text"].strip()
    length = len(model.tokenizer.encode(text))
    counts = numbers("kv-cache", model=model, text=text, steps=3)["computed"]
    assert counts == {"without a cache": 3 * length + 3, "with a cache": length + 2}


def test_the_mask_zeroes_later_weights_and_bytes_get_gpt_2s_symbols():
    found = numbers("masked-scores")
    exponentials = np.tril(np.exp(found["scores"]))
    assert_allclose(found["weights"], exponentials / exponentials.sum(1, keepdims=True), atol=1e-6)
    ((symbols, _),) = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(
        "a café 🤗"
    )
    assert "".join(numbers("byte-mapping")["symbols"]) == symbols


def test_a_title_is_replaced_or_left_off_and_only_a_handout_has_the_note(tmp_path):
    slide, handout = figure("layer-norm"), figure("layer-norm", style="handout", title="$Mine$")
    assert slide.note not in " ".join(helpers.texts_in(slide))
    assert slide.note in " ".join(helpers.texts_in(handout))
    assert "$Mine$" in helpers.texts_in(handout) and slide.title not in helpers.texts_in(handout)
    assert helpers.nlm("figure", "layer-norm", "--no-title", "--out", tmp_path).exit_code == 0
    assert slide.title.split()[-1] not in (tmp_path / "layer-norm.svg").read_text("utf-8")


def test_a_shorter_drawing_removes_the_surplus_frames_and_nothing_else(tmp_path):
    figure("bpe-merges", text="ababab cdcd", merges=2).save(tmp_path)
    (tmp_path / "bpe-merges-3.svg").write_text("mine")
    figure("bpe-merges", text="abab", merges=1).save(tmp_path)
    assert sorted(path.stem[-1] for path in tmp_path.glob("*.svg")) == ["1", "3", "s"]


def test_too_much_for_a_slide_is_shrunk_with_a_warning(capsys):
    drawing = figure("masks", text="a " * 16)
    assert "under the usual 18" in capsys.readouterr().err
    with pytest.raises(AssertionError, match="masks"):
        helpers.assert_is_a_slide(drawing)


def test_masks_heads_and_norms_follow_their_formulas():
    masks, (row, column) = numbers("masks"), np.indices((5, 5))
    assert masks["causal"] == (column <= row).tolist()
    assert masks["window"] == (abs(column - row) < 2).tolist()
    assert masks["padding"][0] == [True] * 5 + [False] * 2
    heads = numbers("multi-head")
    assert_allclose(np.sum(heads["weights"], -1), np.ones((8, 4)), atol=1e-5)
    assert_allclose(heads["z"], np.array(heads["joined"]) @ output_kernel(8), atol=1e-5)
    x, y = map(np.array, numbers("layer-norm").values())
    assert_allclose(y, ((x.T - x.mean(1)) / x.std(1)).T, atol=1e-4)


def test_cross_attention_and_a_new_word_follow_their_rules():
    q, k, v, weights, z = map(np.array, numbers("cross-attention-steps").values())
    exponentials = np.exp(q @ k.T / 2)
    assert weights.shape == (3, 4)
    assert_allclose(z, exponentials / exponentials.sum(1, keepdims=True) @ v, atol=1e-5)
    assert numbers("bpe-new-word")["tokens"] == ["c", "aab", "aac"]


def test_a_product_is_exact_or_refused():
    assert numbers("matrix-product")["c"] == [[13, 1], [6, -3]]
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
    assert (
        model.tokenizer.tokens(model.tokenizer.encode(text))[place_of(model, text, word)] == token
    )


def test_positions_start_at_zero_one_and_the_longest_wave_is_under_the_slides():
    assert numbers("embedding-plus-position")["positions"][0] == [0, 1, 0, 1]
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
    words = "2 blocks, 2 heads, width 16"
    assert words in helpers.texts_in(figure("bert-architecture", model=tiny_bert))


def test_a_token_is_called_masked_only_if_a_mask_hides_it(tiny_bert):
    inputs = {"text": "the film was great", "word": "film"}
    sharp = load(tiny_bert, settings={"mesh.data": 1}).edit("queries", lambda q: 1e7 * q)
    drawing = figure("self-attention", model=sharp, **inputs)
    assert 0 in drawing.numbers["weights"][2] and "masked" not in helpers.texts_in(drawing)
    decoder = Path(__file__).parents[1] / "released/format-1/decoder/model"
    drawing = figure("self-attention", model=decoder, **inputs)
    later = len(drawing.numbers["tokens"]) - 1 - drawing.numbers["word"]
    assert helpers.texts_in(drawing).count("masked") == later > 0


def test_a_users_own_result_takes_the_recorded_ones_place(tmp_path):
    rows = [{"examples": n, "start": "mine", "mean": 0.5 + n / 100} for n in (10, 20)]
    own = {"results": rows, "seeds": [0], "machine": {"cpu": "an abacus"}}
    (tmp_path / "labels-saved.json").write_text(json.dumps(own))
    drawing = figure("labels-saved", results=tmp_path)
    assert drawing.numbers["results"] == rows
    assert "an abacus" in drawing.note and "saves" not in drawing.title
    (tmp_path / "labels-saved.json").write_text("{}")
    with pytest.raises(NlmError, match="is not as its experiment records it"):
        figure("labels-saved", results=tmp_path)


def test_markup_stays_text_and_no_character_is_an_empty_box(tmp_path):
    words = ["</script>", "<b>", "$x$", "$\\frac$", "[/s]", "大型语言模型", "🤗❤️🍾🎉", "\U00013000"]
    drawing = figure("attention-step", text=" ".join(words))
    helpers.assert_is_a_slide(drawing)
    assert {*words[:6], "🤗❤🍾🎉", "<U+13000>"} <= {*helpers.texts_in(drawing)}
    drawing.save(tmp_path)
    texts = [
        own.text
        for own in ElementTree.parse(tmp_path / "attention-step.svg").iterfind(".//{*}text")
    ]
    assert "</script>" in texts and "大型语言模型" not in texts  # That one is drawn as outlines.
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
        ("self-attention", {"text": "a " * 17}, "has 17 words"),
        ("self-attention", {"word": "cat"}, "has no word 'cat'"),
        ("self-attention", {"word": 2}, "Give the word itself"),
        ("self-attention", {"layer": 2}, "Give --model too"),
        ("softmax", {"style": "poster"}, "not a style"),
        ("self-attention", {"text": ["a", "b"]}, "takes one"),
        ("self-attention", {"text": " "}, "does not fit"),
        ("decoder-only", {"model": "bert-base"}, "another kind of model"),
    ],
)
def test_bad_input_is_refused(name, inputs, message):
    with pytest.raises(NlmError, match=message):
        figure(name, **inputs)
