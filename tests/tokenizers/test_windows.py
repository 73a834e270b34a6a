import unicodedata

import numpy as np
import pytest

from nlm_jax import NlmError
from nlm_jax.tokenizers import Tokenizer, train_tokenizer
from nlm_jax.tokenizers.encoded import in_windows
from nlm_jax.tokenizers.training import KINDS
from tests import helpers


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_tokenizer_finds_the_same_words(kind):
    text = "the  greatest café, a plot ."
    tokenizer = train_tokenizer(kind, helpers.story(50) + "café, st", 300).framed("both")
    (tokens,) = tokenizer.locate_all([("a film", text)])
    assert tokens.spans[tokens.begins_word, 0].tolist() == [0, 5, 14, 18, 20, 22, 27]
    assert tokens.ids[tokens.first : -1].tolist() == tokenizer.encode_bare([text])[0]


def test_loose_accents_give_the_same_tokens_at_their_own_places():
    text = "Zoë 한글 q\u0301 is Müller"
    tokenizer, loose = train_tokenizer("byte-bpe", text, 280), unicodedata.normalize("NFD", text)
    whole, apart = tokenizer.locate_all([(text,), (loose,)])
    assert whole.ids.tolist() == apart.ids.tolist()
    assert [unicodedata.normalize("NFC", loose[a:b]) for a, b in apart.spans] == [
        text[a:b] for a, b in whole.spans
    ]


@pytest.mark.parametrize("words", [0, 1, 9, 10, 14, 15, 60])
def test_windows_repeat_the_question_and_cover_the_context_with_overlaps(tiny_bert, words):
    tokenizer, context = Tokenizer.load(tiny_bert), " ".join((helpers.FILLER * 5)[:words])
    windowed = in_windows(list(tokenizer.locate_all([("a dull film", context)])), 15, 1)
    encoded, (windows,) = windowed.encoded, windowed.windows
    for window, ids in zip(windows, np.split(encoded.ids, encoded.offsets[1:]), strict=True):
        part = " ".join(context.split()[window.covered.start : window.covered.stop])
        assert ids.tolist() == tokenizer.encode("a dull film", part)
    assert encoded.lengths.max() <= 15
    assert (len(windows) == 1) == (words <= 9)
    for start in range(words - 4):  # any span of five tokens is whole in some window
        assert any(start in w.covered and start + 4 in w.covered for w in windows)
    assert encoded.ids[windowed.central(0)].tolist() == tokenizer.encode_bare([context])[0]
    for token, place in enumerate(windowed.central(0).tolist()):
        (own,) = (w.covered for w in windows if w.at <= place < w.flat.stop)
        assert min(token - own.start, own[-1] - token) >= min(2, token, words - 1 - token)


def test_a_question_is_cut_only_where_it_would_crowd_its_context_out(tiny_bert):
    tokenizer, long = Tokenizer.load(tiny_bert), "a " * 10
    located = list(tokenizer.locate_all([(long, "film"), (long, long)]))
    encoded = in_windows(located, 16, 1).encoded
    assert encoded.truncated.tolist() == [False, True, True]
    assert encoded.ids[14:30].tolist() == tokenizer.encode("a " * 6, "a " * 7)
    with pytest.raises(NlmError, match="leaves no room"):
        in_windows(located, 4, 1)
