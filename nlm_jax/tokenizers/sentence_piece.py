"""SentencePiece (Kudo and Richardson 2018): trained by its own library, then made lossless.

Nothing is normalised, and a character outside the vocabulary is spelled in bytes.
"""

import io
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from nlm_jax.tokenizers.parts import parts

Algorithm = Literal["unigram", "bpe"]
SPACE = "\u2581"  # how the library writes a space
LONGEST = 1000  # characters: the library drops long lines, or overflows on them
FIXED = 4 + 256  # the special tokens and the bytes
# A text may spell the name of a byte or a special token, and must not be read as that token.
NAME_IN_A_TEXT = r"<(?=(0x[0-9A-F]{2}|pad|unk|/?s)>)"


class TooSmall(Exception):
    """The vocabulary needs at least args[0] entries."""


def train_processor(texts: Iterable[str], vocab_size: int, algorithm: Algorithm) -> Any:
    import sentencepiece

    sentences = [part.removeprefix(" ") for text in texts for part in parts(text, LONGEST)]
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type=algorithm,
            vocab_size=max(vocab_size, FIXED),
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            pad_id=0,
            unk_id=1,
            bos_id=2,
            eos_id=3,
            minloglevel=2,
        )
    except RuntimeError as error:
        if needed := re.search(r"smaller than required_chars. \d+ vs (\d+)", str(error)):
            raise TooSmall(int(needed[1])) from error
        raise
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def converted(processor: Any, algorithm: Algorithm) -> tokenizers.Tokenizer:
    """Convert the pieces to hold real spaces, so that a text may hold the space's sign too."""
    pieces = [processor.id_to_piece(index).replace(SPACE, " ") for index in range(len(processor))]
    model: Any
    if algorithm == "unigram":
        scored = [(piece, processor.get_score(index)) for index, piece in enumerate(pieces)]
        model = models.Unigram(scored, unk_id=1, byte_fallback=True)
    else:
        ids = {piece: index for index, piece in enumerate(pieces)}
        model = models.BPE(ids, _merges(pieces[FIXED:]), unk_token="<unk>", byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Prepend(" ")  # the first word is then like any other
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(" [^ ]*"), "isolated"),
            pre_tokenizers.Split(Regex(NAME_IN_A_TEXT), "merged_with_previous"),
        ]
    )
    backend.decoder = decoders.Sequence(
        [decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return backend


def _merges(pieces: Sequence[str]) -> list[tuple[str, str]]:
    """List the library's merges: any two neighbours that spell a piece, earlier pieces first."""
    known = set(pieces)
    halves = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    return [(left, right) for left, right in halves if left in known and right in known]
