"""A program that follows a release's docs keeps working. docs-N.json has what those showed."""

import operator
from pathlib import Path

import pytest

import nlm_jax
from nlm_jax.config.presets import ALL_PRESETS
from nlm_jax.config.settings import KEYS
from nlm_jax.files import read_json
from tests import examples, helpers

RELEASES = [read_json(path) for path in sorted(Path(__file__).parent.glob("docs-*.json"))]


def has_changed(page, blocks):
    """tests/test_docs.py runs the examples that still stand as they did."""
    path = examples.ROOT / page
    today = examples.blocks_in(path.read_text(encoding="utf-8")) if path.exists() else []
    return not {*map(tuple, blocks)} <= {*today}


@pytest.mark.slow
@pytest.mark.parametrize(
    "blocks",
    [
        pytest.param(blocks, id=page)
        for release in RELEASES
        for page, blocks in release["examples"].items()
        if has_changed(page, blocks)
    ],
)
def test_examples_that_have_been_rewritten_still_run(
    blocks, tiny_bert, reviews, tmp_path, monkeypatch
):
    examples.run(blocks, tiny_bert, reviews, tmp_path, monkeypatch)


@pytest.mark.parametrize("release", RELEASES)
def test_no_documented_name_has_gone(release):
    names = {kind: set(words.split()) for kind, words in release["names"].items()}
    assert names["keys"] - KEYS.keys() == names["presets"] - ALL_PRESETS.keys() == set()
    parameters = (own for _, command in helpers.commands() for own in command.params)
    assert names["flags"] <= {
        flag for own in parameters for flag in (*own.opts, *own.secondary_opts)
    }
    operator.attrgetter(*names["python"])(nlm_jax)  # This raises on a name that has gone.
