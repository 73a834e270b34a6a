"""The attention viewer, in Chromium."""

import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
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
    return visit(tmp_path / "new" / "x.html")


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
    with page.expect_download() as download:
        page.click("#save")
    saved = ElementTree.parse(download.value.path())
    assert len(saved.findall(".//{http://www.w3.org/2000/svg}line")) == 49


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
