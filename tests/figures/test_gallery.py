"""Every figure, and the notebooks. They are in one file, so as to share the small translators."""

import json
import re
import shutil
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
from numpy.testing import assert_allclose

from nlm_jax import figure
from nlm_jax.figures import gallery
from nlm_jax.figures.lectures.small_translator import QUESTION, sentence_pairs, translator
from tests import helpers

pytestmark = pytest.mark.slow
NEEDS = {"3": (), "4": pytest.mark.data}  # by a notebook's number; the others need the hub
ROOT = Path(__file__).parents[2]
PRETRAINED = {"token-splits", "playground", "token-counts", "coreference", "all-heads"}
PRETRAINED |= {"residual-stream", "contextual-vectors"}


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """The folder that `all` writes with no network, what it prints, and its drawings."""
    out, drawings = tmp_path_factory.mktemp("figures"), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(out / "empty"))
        patch.setattr(gallery, "figure", lambda name: drawings.setdefault(name, figure(name)))
        result = helpers.nlm("figure", "all", "--out", out, "--json")
    assert result.exit_code == 0, result.stderr
    return out, helpers.json_lines(result.stdout), drawings


def test_offline_the_pretrained_figures_are_skipped_and_the_rest_drawn(offline):
    out, entries, drawings = offline
    skipped = {entry["name"]: entry["skipped"] for entry in entries if "skipped" in entry}
    assert skipped.keys() == PRETRAINED
    assert all("could not be fetched" in reason for reason in skipped.values())
    index = (out / "index.html").read_text(encoding="utf-8")
    assert index.count("is skipped") == len(skipped)
    assert len(drawings) >= 35
    for name, drawing in drawings.items():
        for kind, start in {"svg": b"<?xml", "png": b"\x89PNG", "pdf": b"%PDF"}.items():
            assert (out / f"{name}.{kind}").read_bytes().startswith(start)
            assert f'href="{name}.{kind}"' in index
        assert json.loads((out / f"{name}.json").read_bytes())["numbers"] == drawing.numbers


def test_no_label_is_clipped_or_overlaps_another(offline):
    for drawing in offline[2].values():
        helpers.assert_legible(drawing)


def test_the_running_example_is_the_slides_though_it_was_never_trained_on(offline):
    assert QUESTION not in dict(sentence_pairs())
    found = {name: drawing.numbers for name, drawing in offline[2].items()}
    spanish = ["Dónde", "está", "la", "biblioteca"]
    assert found["teacher-forcing"]["inputs"] == ["<s>", *spanish]
    assert found["teacher-forcing"]["targets"] == [*spanish, "</s>"]
    steps = found["inference-steps"]["steps"]
    assert [step["candidates"][0] for step in steps] == [*spanish, "</s>"]
    log_p = sum(np.log(step["probabilities"][0]) for step in steps)
    assert found["cross-entropy"]["loss"] == pytest.approx(-log_p / 5, abs=1e-4)
    assert found["beam-search"]["translation"] == " ".join(spanish)
    assert found["beam-search"]["steps"][-1][0]["log_p"] == pytest.approx(log_p, abs=1e-3)
    filled = [np.any(keys, axis=1).sum() for keys in found["kv-cache"]["keys"]]
    assert filled == [1, 2, 3, 4, 5]


def test_the_maps_are_of_a_translation_that_reorders_its_words(offline):
    for name in ("cross-attention", "rnn-alignment"):
        found = offline[2][name].numbers
        assert found["target"].index("vieja") == found["target"].index("biblioteca") + 1
        assert np.shape(found["weights"])[-2:] == (len(found["target"]), len(found["source"]))
        assert_allclose(np.sum(found["weights"], -1), 1, atol=1e-4)


def test_the_measured_figures_take_a_users_own_translator(offline, tmp_path):
    model, pairs = translator(None)[0], tmp_path / "pairs.tsv"
    long = [pair for pair in sentence_pairs() if len(pair[1].split()) > 4]
    pairs.write_text("".join(f"{a}\t{b}\n" for a, b in long[:40]), encoding="utf-8")
    (groups,) = figure("bleu-by-length", model=model, data=pairs).numbers.values()
    assert sum(group["sentences"] for group in groups) == 40
    assert min(group["bleu"] for group in groups) > 80


@pytest.mark.hub
def test_the_pretrained_figures():
    drawings = {name: figure(name) for name in sorted(PRETRAINED)}
    for drawing in drawings.values():
        helpers.assert_legible(drawing)
    tired, wide = (
        dict(zip(own["tokens"], own["weights"], strict=True))
        for own in drawings["coreference"].numbers["sentences"]
    )
    assert max(tired, key=tired.get) == "animal"
    assert wide["street"] > 10 * tired["street"]
    splits = drawings["token-splits"].numbers["unhappiness"]
    assert (splits["words"], len(splits["characters"])) == (["<unk>"], 11)
    assert "".join(splits["subwords"]) == "unhappiness"


def test_the_docs_list_every_figure():
    table = (ROOT / "docs/figures.md").read_text(encoding="utf-8")
    assert {*gallery.FIGURES} - {*re.findall("`(.*?)`", table)} == set()


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=NEEDS.get(path.stem[0], pytest.mark.hub))
        for path in sorted(ROOT.glob("notebooks/*.ipynb"))
    ],
)
def test_a_notebook_runs_and_shows_something(path, tiny_bert, tmp_path, monkeypatch):
    # The hub may not have this model, and a folder wins over a hub name.
    shutil.copytree(tiny_bert, tmp_path / "google/bert_uncased_L-2_H-128_A-2")
    if path.stem.startswith("4"):
        shutil.copytree(tiny_bert, tmp_path / helpers.MINILM)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    for cell in notebook.cells:
        printed = "".join(output.get("text", "") for output in cell.get("outputs", []))
        for tag in cell.metadata.get("tags", []):
            assert {"exercise": "not written it yet", "answer": "That is right"}[tag] in printed
    assert any({"image/png", "text/html"} & {*output.get("data", {})} for output in outputs)
