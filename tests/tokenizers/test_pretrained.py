import pytest

from nlm_jax import NlmError
from nlm_jax.tokenizers import Tokenizer


@pytest.fixture
def tokenizer(tiny_bert):
    return Tokenizer.load(tiny_bert)


def test_a_typed_mask_is_one_token_and_words_split_into_pieces(tokenizer):
    ids = tokenizer.encode("The FILMS [MASK] zebra")
    assert tokenizer.tokens(ids) == ["[CLS]", "the", "film", "##s", "[MASK]", "[UNK]", "[SEP]"]
    assert tokenizer.decode(ids) == "the films"


def test_the_longer_text_of_a_pair_is_cut_and_counted(tokenizer):
    encoded = tokenizer.encode_all([("a film", "it is very very dull"), ("a", "book")], 8)
    assert " ".join(tokenizer.tokens(encoded.ids[:8])) == "[CLS] a film [SEP] it is very [SEP]"
    assert encoded.types[:8].tolist() == [0, 0, 0, 0, 1, 1, 1, 1]
    assert (encoded.lengths.tolist(), encoded.truncated.tolist()) == ([8, 5], [True, False])


def test_a_length_with_no_room_for_text_is_refused(tokenizer):
    with pytest.raises(NlmError, match="at least 3"):
        tokenizer.encode_all([("a film",)], 2)
