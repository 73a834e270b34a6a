"""Similarity and analogy sets."""

import pytest

from nlm_jax.config.run import DataConfig
from nlm_jax.data.layouts.word_sets import read_word_set
from nlm_jax.errors import NlmError


@pytest.mark.parametrize(
    "text",
    [
        "# a comment\ntiger\tcat\t7.35\nbook\tpaper\t7\n",
        "sep=;\r\nfirst;second;score;\r\ntiger;cat;7,35;\r\n;;;\r\nbook;paper;7;\r\n",
        "tiger cat 7.35\n\nbook  paper 7",
    ],
)
def test_pairs_read_the_same_however_they_were_saved(text, tmp_path):
    (path := tmp_path / "pairs.txt").write_bytes(text.encode())
    found = read_word_set(str(path), DataConfig())
    assert (found.pairs, found.analogies) == ([("tiger", "cat", 7.35), ("book", "paper", 7)], [])


@pytest.mark.parametrize("row", ["Total,,14.35", "book,paper,7,checked", "book,paper,n/a"])
def test_a_row_of_neither_kind_is_named(row, tmp_path):
    (path := tmp_path / "pairs.csv").write_text(f"tiger,cat,7.35\n{row}\n")
    with pytest.raises(NlmError, match=r"2.*neither two words and a score"):
        read_word_set(str(path), DataConfig())
