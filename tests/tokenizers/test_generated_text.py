"""From the ids that a model wrote to the text that its user reads."""

import pytest
import tokenizers
from tokenizers import decoders, models

from nlm_jax.tokenizers import Tokenizer


@pytest.fixture
def tokenizer():
    """Llama's kind: a character that is not in the vocabulary is spelled in bytes."""
    entries = ["a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {entry: index for index, entry in enumerate(entries)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(["<pad>", "<s>", "</s>", "<extra_id_0>", "<turn>"])
    return Tokenizer(backend, {})


def test_only_padding_start_and_end_are_dropped(tokenizer):
    ids = tokenizer.encode("<pad><s>a<extra_id_0>a<turn></s>")
    assert tokenizer.generated_text(ids, ends=ids[-2:]) == "a<extra_id_0>a"


def test_a_text_cut_inside_a_character_keeps_the_whole_ones_before_it(tokenizer):
    written = "a你好😀"
    ids = tokenizer.encode(written)
    for length in range(len(ids) + 1):
        expected = written.encode()[:length].decode(errors="replace")
        assert tokenizer.generated_text(ids[:length]) == expected
