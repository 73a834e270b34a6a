"""Entities that end inside a word are learned, and an export finds what `predict` does."""

import runpy

import pytest

import nlm_jax
from tests import helpers
from tests.hub import peers

pytestmark = pytest.mark.slow


def trained_on(name, out):
    settings = {"mesh.data": 1, "data.eval_share": 0, "train.precision": "float32"}
    data = helpers.INPUTS / name
    return nlm_jax.train("tag", model=helpers.MINILM, data=data, out=out, settings=settings)


def exported(model, out, *flags):
    result = helpers.nlm("export", model, "--out", out, "--set=mesh.data=1", *flags)
    assert result.exit_code == 0, result.stderr
    return runpy.run_path(str(out / "tagger.py"))["Tagger"]()


def names(entities):
    return [entity["text"] for entity in entities]


@pytest.mark.hub
@pytest.mark.peer
def test_finnish_names_are_found_without_their_endings_in_transformers_too(tmp_path):
    import transformers

    model, text = trained_on("finnish-endings.jsonl", tmp_path), "Liisalla on koti Vaasassa"
    assert names(model(text)["entities"]) == ["Liisa", "Vaasa"]
    assert model.evaluate(helpers.INPUTS / "finnish-endings.jsonl")["f1"] == 1
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    assert theirs(text)["input_ids"] == model.tokenizer.encode(text)


@pytest.mark.hub
@pytest.mark.onnx
def test_an_export_finds_korean_names_without_their_particles(tmp_path):
    model, text = trained_on("korean-particles.jsonl", tmp_path / "run"), "김하늘씨가 서울에서 왔다"
    tagger = exported(tmp_path / "run", tmp_path / "out")
    assert names(tagger(text)) == names(model(text)["entities"]) == ["김하늘", "서울"]


@pytest.mark.peer
@pytest.mark.onnx
@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "roberta"])
def test_an_export_agrees_with_predict_in_any_script_and_on_long_texts(tmp_path, kind):
    folder = peers.write_folder(kind, tmp_path / "model", "tag")
    helpers.edit_json(folder / "config.json", id2label={0: "I-Y", 1: "B-X", 2: "I-X"})
    model, tagger = nlm_jax.load(folder), exported(folder, tmp_path / "out")
    texts = ["The films, café.", "大型の映画です film", "서울에서 왔다", "", helpers.story(20)]
    expected = [found["entities"] for found in model(texts)]
    assert expected[-1][-1]["end"] > len(texts[-1]) / 2
    for text, entities in zip(texts, expected, strict=True):
        assert tagger(text) == [{k: v for k, v in e.items() if k != "score"} for e in entities]
