"""Every figure, and the site. They are in one file, so as to share the small translators."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose

from nlm_jax import NlmError, figure, load
from nlm_jax.figures import gallery
from nlm_jax.figures.drawing import Drawing
from nlm_jax.figures.lectures.small_translator import sentence_pairs, translator
from nlm_jax.figures.lectures.subjects import BERT, QUESTION
from nlm_jax.teaching.lectures import LECTURES
from tests import helpers

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
PRETRAINED = {"token-splits", "playground", "token-counts", "coreference", "all-heads"}
PRETRAINED |= {"residual-stream", "contextual-vectors", "head-relations", "text-classification"}
PRETRAINED |= {"bert-pre-training"}
TRAIN_BOTH = """
from nlm_jax.figures.lectures.small_translator import translator
translator(None), translator(None, "rnn-bahdanau")
"""
# Sphinx changes the signatures of what it documents, so it gets a process of its own.
BUILD_SITE = """
import json, sys
from nlm_jax.figures import gallery
from sphinx.cmd.build import main
gallery.save_all = lambda *_: json.load(sys.stdin)
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """The folder that `all` writes with no network, what it prints, and its drawings."""
    out, drawings = tmp_path_factory.mktemp("figures"), {}
    # With XLA's optimisations, which the tests turn off, they train in a fraction of the time.
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}
    subprocess.run([sys.executable, "-c", TRAIN_BOTH], env=environment, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(out / "empty"))
        patch.setattr(Drawing.as_bytes, "__defaults__", (18,))  # Nobody looks at these pixels.
        patch.setattr(
            gallery,
            "figure",
            lambda name, **options: drawings.setdefault(name, figure(name, **options)),
        )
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
        assert all(f'src="{frame.name}.svg"' in index for frame in drawing.frames)
        assert json.loads((out / f"{name}.json").read_bytes())["numbers"] == drawing.numbers


def test_every_figure_is_a_slide_with_labels_of_18_points_that_do_not_overlap(offline):
    for drawing in offline[2].values():
        helpers.assert_is_a_slide(drawing)


def test_the_words_in_an_svg_file_are_text_of_18_points_or_more(offline):
    for name in ("self-attention", "labels-saved", "glue-table"):
        texts = list(ElementTree.parse(offline[0] / f"{name}.svg").iterfind(".//{*}text"))
        assert offline[2][name].title in [text.text for text in texts]
        assert offline[2][name].origin in [text.text for text in texts]
        for style in (text.get("style") for text in texts if text.text != offline[2][name].origin):
            assert float(re.search(r"([\d.]+)px", style)[1]) >= 18
            assert style.count("sans-serif") == 1 and "nlm_jax" not in style


@pytest.mark.parametrize(
    "name", ["self-attention", "multi-head", "bpe-merges", "inference-steps", "kv-cache"]
)
def test_each_frame_adds_to_the_last_and_moves_nothing(offline, name):
    def drawn(frame):
        (page,) = frame.figure.axes
        texts = {(own.get_text(), own.get_position()) for own in page.texts}
        return {own for own in texts if own[0] != frame.title} | {
            own.get_coordinates().tobytes() for own in page.collections
        }

    frames = [drawn(frame) for frame in (*offline[2][name].frames, offline[2][name])]
    assert len(frames) >= 4
    assert all(before < after for before, after in pairwise(frames))


def test_the_running_example_is_the_slides_though_it_was_never_trained_on(offline):
    assert QUESTION not in dict(sentence_pairs())
    found = {name: drawing.numbers for name, drawing in offline[2].items()}
    spanish = ["Dónde", "está", "la", "biblioteca"]
    assert found["teacher-forcing"]["inputs"] == ["<s>", *spanish]
    assert found["teacher-forcing"]["targets"] == [*spanish, "</s>"]
    steps = found["inference-steps"]["steps"]
    assert [step["candidates"][0] for step in steps] == [*spanish, "</s>"]
    drawn = helpers.texts_in(offline[2]["inference-steps"])
    assert (drawn.count("<s>"), drawn.count("encoder")) == (5, 1)  # Each step reads from the start.
    log_p = sum(np.log(step["probabilities"][0]) for step in steps)
    assert found["cross-entropy"]["loss"] == pytest.approx(-log_p / 5, abs=1e-4)
    assert found["kv-cache"]["computed"] == {"without a cache": 15, "with a cache": 5}
    assert found["kv-cache"]["flops"]["with a cache"] == 5 * 2 * 2 * (2 * 48 * 48)
    asked = figure("teacher-forcing", text=f"{QUESTION}?", pair="¿Dónde está la biblioteca?")
    assert asked.numbers["targets"] == ["¿", *spanish, "?", "</s>"]


def test_the_beam_search_prunes_and_beats_the_greedy_text(offline):
    drawing, (model, _) = offline[2]["beam-search"], translator(None)
    found, source = drawing.numbers, "I love the library"
    assert "likelier text" in drawing.title
    assert found["translation"] == model(source, settings={"decode.beams": 2})["text"]
    assert found["greedy"]["translation"] == model(source, settings={"decode.beams": 1})["text"]
    assert found["steps"][-1][0]["log_p"] == pytest.approx(
        model.score([source], [found["translation"]])[0], abs=1e-3
    )
    assert [beam["kept"] for beam in found["steps"][1]] == [True, True, False, False]


def test_an_unknown_word_is_an_error(offline):
    with pytest.raises(NlmError, match="does not know 'Kde', 'je'"):
        figure("inference-steps", text="Kde je the library")
    with pytest.raises(NlmError, match="does not know 'knihovna'"):
        figure("cross-entropy", pair="Dónde está knihovna")


def test_the_maps_are_of_a_translation_that_reorders_its_words(offline):
    pairs = {"cross-attention": {"biblioteca": "library", "vieja": "old", "Hoy": "today"}}
    pairs["rnn-alignment"] = {"biblioteca": "library", "vieja": "old"}
    for name, words in pairs.items():
        found = offline[2][name].numbers
        most = dict(zip(found["target"], np.argmax(found["weights"], 1), strict=True))
        assert {word: found["source"][most[word]] for word in words} == words
        assert_allclose(np.sum(found["weights"], -1), 1, atol=1e-4)


def test_the_titles_of_the_measured_figures_are_true_of_their_data(offline):
    found = {name: drawing.numbers for name, drawing in offline[2].items()}
    attends, plain = ([band["bleu"] for band in own] for own in found["bleu-by-length"].values())
    assert plain[0] > 0.9 * attends[0] and min(attends) > 90
    assert (np.diff(plain) < 0).all() and plain[-1] < 0.75 * attends[-1]
    losses, unigram = found["residuals-compared"]["losses"], found["residuals-compared"]["unigram"]
    assert all(run[-1] > unigram - 0.1 for run in losses["without residuals"]["16"])
    assert all(run[-1] < unigram - 0.9 for run in losses["with residuals"]["16"])
    trained = {kind: min(runs) for kind, runs in found["positions-compared"]["accuracy"].items()}
    assert trained == pytest.approx(
        {"none": 0.5, "sinusoidal": 1, "learned": 1, "rotary": 1}, abs=0.02
    )
    faded = {name: own[100] / own[10] for name, own in found["gradients"]["distance"].items()}
    assert max(faded["rnn"], faded["lstm"]) < 1e-3 < 0.5 < faded["transformer"]
    means = [own["mean"] for own in found["labels-saved"]["results"]]
    assert np.greater(means[::2], means[1::2]).all()
    flops = [found["complexity"][kind]["flops"] for kind in ("self-attention", "recurrent")]
    ratios = np.divide(flops[0]["values"], flops[1]["values"])
    assert_allclose(ratios, np.divide(flops[0]["lengths"], 512))


def test_the_measured_figures_take_a_users_own_translator(offline, tmp_path):
    model, pairs = translator(None)[0], tmp_path / "pairs.tsv"
    long = [pair for pair in sentence_pairs() if len(pair[1].split()) > 4]
    pairs.write_text("".join(f"{a}\t{b}\n" for a, b in long[:40]), encoding="utf-8")
    (groups,) = figure("bleu-by-length", model=model, data=pairs).numbers.values()
    assert sum(group["sentences"] for group in groups) == 40
    assert min(group["bleu"] for group in groups) > 80


@pytest.fixture(scope="module")
def pretrained():
    return {name: figure(name) for name in sorted(PRETRAINED)}


@pytest.mark.hub
def test_the_pretrained_figures(pretrained):
    for drawing in pretrained.values():
        helpers.assert_is_a_slide(drawing)
    assert pretrained["coreference"].title.endswith('"it" looks most at "animal"')
    # The figure says that this head is no proof.
    _, wide = pretrained["coreference"].numbers["sentences"]
    assert "wide" in wide["tokens"] and wide["most"] == "animal"
    counts = pretrained["token-counts"].numbers
    lost = {name: own["图书馆在哪里？"] for name, own in counts["unknown"].items()}  # noqa: RUF001
    assert lost["bert-base-uncased"] == 5 and lost["bert-base-multilingual-cased"] == 0
    assert "5 unknown" in helpers.texts_in(pretrained["token-counts"])
    drawn = pretrained["bert-pre-training"].numbers
    first, second = " ".join(drawn["tokens"][1:-1]).split(" [SEP] ")
    fills = load(BERT, settings={"mesh.data": 1})(first, pair=second)["fills"]
    for found, expected in zip(drawn["fills"], fills, strict=True):
        assert found["probabilities"] == pytest.approx([f["score"] for f in expected[:3]], abs=1e-3)
    cosines = np.array(pretrained["contextual-vectors"].numbers["cosines"]["last layer"])
    assert min(cosines[:3, :3].min(), cosines[3:6, 3:6].min()) > cosines[:3, 3:6].max()
    assert cosines[6, :6].max() < min(cosines[:3, :3].min(), cosines[3:6, 3:6].min())
    splits = pretrained["token-splits"].numbers["unhappiness"]
    assert (splits["words"], len(splits["characters"])) == (["<unk>"], 11)
    assert "".join(splits["subwords"]).lstrip("_") == "unhappiness"


def test_a_deck_has_real_titles_notes_and_alternative_text_with_the_lecturers_sentence(
    offline, tmp_path, monkeypatch
):
    from pptx import Presentation

    from nlm_jax.teaching import decks

    short = {"One": "query-key-value masks", "Two": "three-architectures kv-cache"}
    monkeypatch.setitem(LECTURES, "pohland", LECTURES["pohland"]._replace(parts=short))
    monkeypatch.setattr(decks, "DPI", 20)
    example = "--text", "cats <b>eat</b> fish", "--pair", "gatos comen", "--out", tmp_path
    decoder = ROOT / "tests/released/format-1/decoder/model"
    result = helpers.nlm("deck", "pohland", *example, "--json")
    (written,) = helpers.json_lines(result.stdout)
    uses = {
        "query-key-value": ["text"],
        "masks": ["text"],
        "three-architectures": [],
        "kv-cache": [],
    }
    assert written["figures"] == uses and "kv-cache keeps its own sentence" in result.stderr
    opening, part, *slides = Presentation(tmp_path / "pohland.pptx").slides
    assert (opening.shapes.title.text, part.shapes.title.text) == (LECTURES["pohland"].title, "One")
    expected = [frame for name in uses for frame in (*offline[2][name].frames, offline[2][name])]
    slides = [slide for slide in slides if slide.shapes.title.text != "Two"]
    assert [slide.shapes.title.text for slide in slides] == [frame.title for frame in expected]
    images = set()
    for slide, frame in zip(slides, expected, strict=True):
        _, picture, foot = slide.shapes
        assert foot.text == frame.origin and frame.note in slide.notes_slide.notes_text_frame.text
        assert len(picture._element.nvPicPr.cNvPr.get("descr")) > len(frame.title) + 30
        assert picture.top >= slide.shapes.title.top + slide.shapes.title.height
        images.add(picture.image.sha1)
    assert len(images) == len(slides)

    own = decks._drawn("kv-cache", decks.Example("and plot", None, [load(decoder)]))
    assert own.uses == ["model", "text"] and own.frames[0].origin.startswith("A real model")
    (tmp_path / "pohland.pptx").write_text("edited")
    assert helpers.nlm("deck", "pohland", *example).exit_code == 2


def test_each_figure_of_a_lecture_has_its_notes():
    notes = tomllib.loads((ROOT / "nlm_jax/teaching/notes.toml").read_text(encoding="utf-8"))
    assert notes.keys() == {name for lecture in LECTURES.values() for name in lecture.figures}
    assert notes.keys() <= gallery.FIGURES.keys()
    assert all(own.keys() == {"shows", "say"} for own in notes.values())


def test_the_docs_list_every_figure():
    table = (ROOT / "docs/figures.md").read_text(encoding="utf-8")
    assert {*gallery.FIGURES} - {*re.findall("`(.*?)`", table)} == set()


@pytest.mark.hub
@pytest.mark.data
@pytest.mark.docs
def test_the_site_builds_with_its_notebooks_and_has_no_dead_link(
    offline, pretrained, tiny_bert, tmp_path, monkeypatch
):
    clone, site = tmp_path / "clone", tmp_path / "site"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "runs", "build", "format-*"))
    # The hub may not have the first model, the second is slow, and a folder wins over a hub name.
    for model in ("google/bert_uncased_L-2_H-128_A-2", helpers.MINILM):
        shutil.copytree(tiny_bert, clone / "notebooks" / model)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    # The other tests have drawn all the figures, and saved most of them.
    shutil.copytree(offline[0], site / "gallery")
    for drawing in pretrained.values():
        drawing.save(site / "gallery")
    monkeypatch.setattr(Drawing, "save", lambda drawing, folder: None)
    monkeypatch.setattr(gallery, "figure", lambda name, **_: (offline[2] | pretrained)[name])
    entries = json.dumps(gallery.save_all(site / "gallery", {}))
    beside_the_models = "-D", "nb_execution_in_temp=0"
    arguments = "-W", "-q", *beside_the_models, "-c", clone / "docs", clone, site
    command = [sys.executable, "-c", BUILD_SITE, *arguments]
    subprocess.run(command, input=entries, text=True, check=True)

    pages = {path: path.read_text(encoding="utf-8") for path in site.rglob("*.html")}
    for path, page in pages.items():
        for link in map(urlsplit, re.findall(r'<\w+ [^<>]*?\b(?:href|src)="([^"$]*)"', page)):
            if not link.scheme and "_static" not in path.parts:
                target = (path.parent / unquote(link.path)).resolve() if link.path else path
                assert target.exists(), (path.name, link)
                assert not link.fragment or f'id="{link.fragment}"' in pages[target], (
                    path.name,
                    link,
                )
    assert all(
        f"gallery/{name}.svg" in pages[site / "docs/gallery.html"] for name in gallery.FIGURES
    )
    assert 'id="nlm_jax.ops.scaled_dot_scores"' in pages[site / "docs/api.html"]
    for path in ROOT.glob("notebooks/*.ipynb"):
        page = pages[site / f"notebooks/{path.stem}.html"]
        outputs = "".join(re.findall(r'(?s)<div class="output stream.*?</pre>', page))
        tags = [
            cell["metadata"].get("tags", [""])[0] for cell in json.loads(path.read_bytes())["cells"]
        ]
        for tag, printed in {"exercise": "not written it yet", "answer": "That is right"}.items():
            assert outputs.count(printed) >= tags.count(tag)
        assert "ipywidgets" not in page  # Rich warns if it is asked to animate without them.
        assert re.search(r'output text_html|<img alt="../_images', page)
