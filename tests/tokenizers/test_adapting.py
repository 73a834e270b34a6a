"""A tokenizer that is changed to cut words at a file's affixes."""

import pytest

from nlm_jax.tasks.tag.rows import word_spans
from nlm_jax.tokenizers import adapting, train_tokenizer


@pytest.mark.parametrize("kind", ["wordpiece", "unigram", "byte-bpe"])
@pytest.mark.parametrize(
    ("text", "prefixes", "suffixes", "words"),
    [
        ("Liisalla on Markalla", [], ["lla", "alla"], "Liis a lla on Mark a lla"),
        ("وبيروت وبعمان", ["و", "وب"], [], "و ب يروت و ب عمان"),
    ],
)
def test_a_word_is_cut_at_every_affix_that_it_has(kind, text, prefixes, suffixes, words):
    tokenizer = adapting.cutting(train_tokenizer(kind, [text] * 9, 300), prefixes, suffixes)
    (tokens,) = tokenizer.locate_all([(text,)])
    assert [text[start:end] for start, end in word_spans(tokens)] == words.split()
