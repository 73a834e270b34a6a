"""The attention viewer and the explorer, in Chromium."""

import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import nlm_jax
from nlm_jax.report.viewer import AttentionMap, AttentionView
from tests import helpers

pytestmark = pytest.mark.browser
TEXT = "the film was very dull"
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture
def visit(browser):
    """Open a file. The test fails if its script does, or if it asks for anything else."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("request", lambda r: r.url.startswith(("file:", "data:", "blob:")) or faults.append(r))
    yield lambda path: (page.goto(path.as_uri()), page)[1]
    page.close()
    assert faults == []


@pytest.fixture(scope="module")
def own(tiny_bert):
    return nlm_jax.load(tiny_bert).attention(TEXT).maps["encoder"]


@pytest.fixture
def page(visit, tiny_bert, tmp_path):
    result = helpers.nlm("attention", tiny_bert, TEXT, "--out", tmp_path / "new" / "x.html")
    assert result.exit_code == 0, result.stderr
    page = visit(tmp_path / "new" / "x.html")
    for picker in ("#layer", "#head"):
        page.select_option(picker, label="1")
    return page


def drawn(page, shape=(7, 7)):
    weights = np.zeros(shape)
    read = (
        "all => all.map(l => [+l.dataset.from, +l.dataset.to, +l.getAttribute('stroke-opacity')])"
    )
    for row, column, weight in page.locator("line").evaluate_all(read):
        weights[row, column] = weight
    return weights


def test_picking_a_head_draws_its_weights(page, own):
    assert np.abs(own.weights[1, 1] - own.weights[0, 0]).max() > 0.02
    assert_allclose(drawn(page), own.weights[0, 0], atol=1e-3)
    page.select_option("#layer", label="2")
    page.select_option("#head", label="2")
    assert_allclose(drawn(page), own.weights[1, 1], atol=1e-3)


def test_the_pointer_and_the_keys_pick_a_token(page, own):
    page.focus("#layer")
    page.hover("[data-query='2']")
    assert_allclose(drawn(page), own.weights[0, 0] * (np.arange(7) == 2)[:, None], atol=1e-3)
    for key in ("ArrowDown", "ArrowRight", "PageDown"):
        page.keyboard.press(key)
    assert_allclose(drawn(page), own.weights[1, 1] * (np.arange(7) == 3)[:, None], atol=1e-3)
    most = own.key_tokens[own.weights[1, 1, 3].argmax()]
    assert page.inner_text("#status").startswith(f"was looks most at {most}")


def test_the_overview_leads_to_a_head_whose_scores_give_its_weights(page, own):
    page.keyboard.press("2")
    assert page.locator("image").count() == 4
    page.click("[data-layer='1'][data-head='0']")
    page.keyboard.press("3")
    page.hover("[data-query='4']")
    scores = np.array(page.locator(".score").all_text_contents(), float)
    assert_allclose(np.exp(scores) / np.exp(scores).sum(), own.weights[1, 0, 4], atol=3e-3)


def test_the_view_is_saved_as_svg(page):
    def saved_lines():
        with page.expect_download() as download:
            page.click("#save")
        return len(ElementTree.parse(download.value.path()).findall(".//{*}line"))

    assert saved_lines() == 49
    page.click("[data-query='2']")
    page.hover("[data-query='5']")
    assert saved_lines() == 7 and drawn(page)[2].sum() > 0.99
    page.keyboard.press("ArrowDown")  # The keys still work after saving.
    page.keyboard.press("PageDown")
    before = drawn(page)
    page.reload()
    assert before[3].sum() > 0.99 and (drawn(page) == before).all()


def test_the_heat_map_can_hide_special_tokens_and_the_legend_a_head(page, own):
    page.select_option("#head", label="all")
    page.click("[data-toggle='0'] rect")
    assert_allclose(drawn(page), own.weights[0, 1], atol=1e-3)
    page.check("#plain")
    page.keyboard.press("4")
    assert page.locator("[data-query] text").all_text_contents() == TEXT.split()
    assert_allclose(
        numbers(page, ".number").reshape(5, 5), own.weights[0, 0, 1:-1, 1:-1], atol=6e-3
    )


def numbers(page, selector):
    texts = page.locator(selector).all_text_contents()
    return np.array(
        [
            t.replace("\u2212", "-").replace("\u221e", "inf").rstrip("%")
            for t in texts
            if t != "\u2026"
        ],
        float,
    )


PUBLISHED = {
    "google-bert/bert-base-uncased": ("AutoModelForMaskedLM", "The <b> film was [MASK]."),
    "openai-community/gpt2": ("AutoModelForCausalLM", "</script> The film was"),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", "translate English to German: Good night"),
}


@pytest.mark.hub
@pytest.mark.peer
@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_explorer_shows_transformers_numbers_on_a_laptop_and_a_projector(visit, tmp_path, name):
    import torch
    import transformers

    kind, text = PUBLISHED[name]
    pair = "Gute Nacht" if "t5" in name else None
    explorer = nlm_jax.load(name, settings={"mesh.data": 1}).explore(text, pair)
    explorer.save(tmp_path / "page.html")
    inputs = dict(
        zip(
            ("input_ids", "decoder_input_ids"),
            (torch.tensor([s["ids"]]) for s in explorer.stacks),
            strict=False,
        )
    )
    model = getattr(transformers, kind).from_pretrained(name, attn_implementation="eager")
    with torch.no_grad():
        theirs = model(**inputs, output_attentions=True, output_hidden_states=True)
    side, stack = "decoder_" * bool(pair), explorer.stacks[-1]["name"]
    page = visit(tmp_path / "page.html")

    def step(title, selector=".number"):
        page.click(f"[data-step='{stack} {title}']")
        return numbers(page, selector)

    step("softmax")
    for picker, index in ("#layer", 3), ("#head", 2), ("#query", 2):
        page.select_option(picker, index=index)
    for prefix, field in [
        ("", f"{side}attentions"),
        *[("cross_", "cross_attentions")] * bool(pair),
    ]:
        weights = theirs[field][3][0, 2].numpy()
        assert_allclose(step(f"{prefix}softmax").reshape(weights.shape), weights, atol=6e-3)
        scores = step("cross_scores" if prefix else "mask").reshape(weights.shape)
        assert_allclose(scipy.special.softmax(scores, -1), weights, atol=0.03)
    states = [state[0, 2, :4].numpy() for state in theirs[f"{side}hidden_states"]]
    assert_allclose(
        step("embeddings", "[data-vector=residual_in] text")[:2], states[0][:2], rtol=6e-3
    )
    assert_allclose(
        step("feed-forward", "[data-vector=residual] text"), states[4], rtol=6e-3, atol=2e-4
    )
    best = theirs.logits[0, 2].topk(10)
    assert_allclose(step("logits", ".logit"), best.values, atol=0.02)
    page.fill("#temperature", "2")
    assert_allclose(
        numbers(page, ".share")[:10],
        100 * (theirs.logits[0, 2] / 2).softmax(-1)[best.indices],
        atol=0.1,
    )

    for width, height in (1366, 768), (1920, 1080):
        page.set_viewport_size({"width": width, "height": height})
        for button in page.locator("nav button").all():
            button.click()
            box = page.locator("#stage svg").bounding_box()
            right, bottom = (box["x"] + box["width"]) / width, (box["y"] + box["height"]) / height
            assert 0.5 < max(right, bottom) <= 1, button.inner_text()
    page.click("nav button")
    assert page.locator("[data-query] text").all_text_contents() == explorer.stacks[0]["tokens"]


def test_a_classifier_is_explored_to_its_classes_which_stay_text(visit, tiny_bert, tmp_path):
    model = nlm_jax.load(tiny_bert, head="classify", labels=["</script><i>a", "b"])
    model.save(tmp_path / "model")
    assert (
        helpers.nlm("explore", tmp_path / "model", TEXT, "--out", tmp_path / "x.html").exit_code
        == 0
    )
    page = visit(tmp_path / "x.html")
    for _ in range(12):
        page.keyboard.press("ArrowRight")
    shown = dict(
        zip(page.locator(".name").all_text_contents(), numbers(page, ".share") / 100, strict=True)
    )
    assert (
        shown == pytest.approx(model(TEXT)["scores"], abs=1e-3) and page.locator("i").count() == 0
    )


def test_markup_stays_text_in_the_page_and_in_a_notebooks_frame(visit, own, tmp_path):
    tokens = ["</script>", "<b>", "$x$", "[/s]", "<!--", '"><i>&amp;', "大型"]
    view = AttentionView("<b>m</b>", {"encoder": own._replace(query_tokens=tokens)})
    view.save(tmp_path / "page.html")
    (tmp_path / "cell.html").write_text(f"<meta charset=utf-8>{view._repr_html_()}", "utf-8")
    for name, frame in {"page.html": 0, "cell.html": 1}.items():
        shown = visit(tmp_path / name).frames[frame]
        assert shown.locator("[data-query] text").all_text_contents() == tokens
        assert shown.locator("b, i").count() == 0


def test_each_kind_of_attention_has_its_own_shape(visit, own, tmp_path):
    weights = np.random.default_rng(0).dirichlet(np.ones(3), (1, 1, 2))
    maps = {"encoder": own, "rnn": AttentionMap(["x", "y"], ["a", "b", "c"], weights)}
    AttentionView("m", maps).save(tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    for key in ("PageDown", "ArrowRight", "3"):  # none of which an RNN has
        page.keyboard.press(key)
    page.select_option("#kind", label="rnn")
    assert_allclose(drawn(page, (2, 3)), weights[0, 0], atol=2e-3)
