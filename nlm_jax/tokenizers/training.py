"""Making tokenizers: each kind that is trained on a corpus, and those of given words."""

import io
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from nlm_jax import console
from nlm_jax.arguments import refuse_table
from nlm_jax.errors import NlmError, suggestion
from nlm_jax.tokenizers import bpe
from nlm_jax.tokenizers.classes import GENERIC
from nlm_jax.tokenizers.loading import byte_backend, wordpiece_backend
from nlm_jax.tokenizers.scripts import parts
from nlm_jax.tokenizers.tokenizer import Tokenizer

SPECIALS = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
BERT_SPECIALS = {
    f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")
}
LARGEST = 2**22  # more than any sample allows; the libraries allocate by what is asked
SAMPLE = 10_000_000  # characters; more hardly changes a subword vocabulary
SAMPLE_ACROSS_SPACES = 2_000_000  # then no word is stored just once
WORDS = pre_tokenizers.Split(Regex(r"<unk>|\w+(?:['\x{2019}]\w+)*|\S|\n"), "removed", invert=True)
Trace = Callable[[bpe.Merge], None]
Algorithm = Literal["unigram", "bpe"]
SPACE = "\u2581"  # how SentencePiece writes a space
LONGEST_LINE = 1000  # characters: SentencePiece drops long lines, or overflows on them
FIXED = 4 + 256  # its special tokens and the bytes
# A text may spell the name of a byte or a special token, and must not be read as that token.
NAME_IN_A_TEXT = r"<(?=(0x[0-9A-F]{2}|pad|unk|/?s)>)"
FIRST_WORD = len(SPECIALS)  # the ids before it stand for no word


def train_tokenizer(
    kind: str,
    texts: Iterable[str],
    vocab_size: int,
    *,
    cross_spaces: bool = False,
    trace: Trace | None = None,
) -> Tokenizer:
    """Train a tokenizer on `texts`, and return it.

    - `kind` is "word", "character", "bpe", "unigram", "sentencepiece-bpe", "byte-bpe" or
      "wordpiece".
    - `vocab_size` is the largest size of the vocabulary, including the special tokens.
    - `cross_spaces` lets a token span several words. It is only for "bpe".
    - `trace` is a function that is called with each merge. It is only for "bpe".
    """
    if kind not in KINDS:
        raise NlmError(f"{kind} is not a kind of tokenizer. {suggestion(kind, KINDS)}")
    if kind != "bpe" and (cross_spaces or trace):
        raise NlmError(
            f"{'--cross-spaces' if cross_spaces else 'A trace'} is for bpe, not {kind}.\n"
            "Leave it out."
        )
    refuse_table(texts)
    vocab_size = min(max(vocab_size, 1), LARGEST)
    options = {"cross_spaces": cross_spaces, "trace": trace} if kind == "bpe" else {}
    try:
        backend = KINDS[kind]([texts] if isinstance(texts, str) else texts, vocab_size, **options)
        if backend.get_vocab_size() > vocab_size:
            raise TooSmall(backend.get_vocab_size())
    except TooSmall as needed:
        raise NlmError(
            f"A vocabulary of {vocab_size:,} is too small for {kind}: its special tokens and the "
            f"alphabet take {needed.args[0]:,}.\nAsk for at least that many."
        ) from None
    if (size := backend.get_vocab_size()) < vocab_size and kind != "character":
        console.say(f"The text allows a vocabulary of {size:,}, not {vocab_size:,}.")
    return _with_specials(backend, BERT_SPECIALS if kind == "wordpiece" else SPECIALS)


def _with_specials(backend: tokenizers.Tokenizer, specials: dict[str, str]) -> Tokenizer:
    # <unk> is left an ordinary token, so that decoding shows it.
    backend.add_special_tokens([token for token in specials.values() if token != "<unk>"])
    config = {
        "tokenizer_class": GENERIC,
        "split_special_tokens": specials != BERT_SPECIALS,  # a "</s>" in a text is only text
        "clean_up_tokenization_spaces": False,
    }
    return Tokenizer(backend, config | specials)


def _word(texts: Iterable[str], vocab_size: int) -> tokenizers.Tokenizer:
    """Keep the commonest words and punctuation marks. Decoding puts a space between any two."""
    words = Counter(word for text in _sample(texts) for word, _ in WORDS.pre_tokenize_str(text))
    backend = tokenizers.Tokenizer(models.WordLevel(_commonest(words, vocab_size), "<unk>"))
    backend.pre_tokenizer = WORDS
    return backend


def _character(texts: Iterable[str], vocab_size: int) -> tokenizers.Tokenizer:
    characters = Counter[str]()
    for text in texts:
        characters.update(text)
    return _merging(_commonest(characters, vocab_size), [])


def _bpe(
    texts: Iterable[str], vocab_size: int, cross_spaces: bool, trace: Trace | None
) -> tokenizers.Tokenizer:
    sample = _sample(texts, SAMPLE_ACROSS_SPACES if cross_spaces else SAMPLE)
    ids = _numbered(sorted(set("".join(sample))))
    merges = []
    for merge in bpe.learn_merges(sample, cross_spaces=cross_spaces):
        if len(ids) >= vocab_size:
            break
        if merge.token in SPECIALS.values() or merge.left not in ids or merge.right not in ids:
            continue  # a "</s>" in a text must not become the end token
        ids.setdefault(merge.token, len(ids))
        merges.append((merge.left, merge.right))
        if trace:
            trace(merge)
    backend = _merging(ids, merges)
    if not cross_spaces:
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(bpe.WORD), "isolated")
    return backend


def _sentence_piece(
    algorithm: Algorithm, texts: Iterable[str], vocab_size: int
) -> tokenizers.Tokenizer:
    return converted(train_processor(_sample(texts), vocab_size, algorithm), algorithm)


def _byte_bpe(texts: Iterable[str], vocab_size: int) -> tokenizers.Tokenizer:
    """Train GPT-2's kind: BPE over the 256 bytes, so nothing is unknown."""
    backend = byte_backend(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(SPECIALS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_sample(texts), trainer)
    return backend


def _wordpiece(texts: Iterable[str], vocab_size: int) -> tokenizers.Tokenizer:
    """Train uncased BERT's kind: lower case, no accents, and ## before a piece inside a word."""
    backend = wordpiece_backend(models.WordPiece(unk_token="[UNK]"))
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size, special_tokens=list(BERT_SPECIALS.values()), show_progress=False
    )
    backend.train_from_iterator(_sample(texts), trainer)
    return backend


KINDS: dict[str, Callable[..., Any]] = {
    "word": _word,
    "character": _character,
    "bpe": _bpe,
    "unigram": partial(_sentence_piece, "unigram"),
    "sentencepiece-bpe": partial(_sentence_piece, "bpe"),
    "byte-bpe": _byte_bpe,
    "wordpiece": _wordpiece,
}


def _merging(ids: dict[str, int], merges: list[bpe.Pair]) -> tokenizers.Tokenizer:
    """Build a tokenizer that splits a text into characters, and applies the merges in order."""
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    return backend


def _numbered(tokens: Iterable[str]) -> dict[str, int]:
    return {token: i for i, token in enumerate(dict.fromkeys([*SPECIALS.values(), *tokens]))}


def _commonest(counts: Counter[str], vocab_size: int) -> dict[str, int]:
    ids = _numbered(token for token, _ in counts.most_common())
    return {token: i for token, i in ids.items() if i < max(vocab_size, len(SPECIALS) + 1)}


def _sample(texts: Iterable[str], most: int = SAMPLE) -> list[str]:
    """Return the whole corpus if it has at most so many characters, or parts from all over it."""
    draws = random.Random(0)
    share, size = 1.0, 0  # of the corpus that is kept
    kept: list[tuple[float, str]] = []
    for part in (part for text in texts for part in parts(text, 100_000)):
        if (draw := draws.random()) < share:
            kept.append((draw, part))
            size += len(part)
        while size > most:
            share *= 0.8
            kept = [(draw, part) for draw, part in kept if draw < share]
            size = sum(len(part) for _, part in kept)
    if not any(part.strip() for _, part in kept):
        raise NlmError("There is no text to train a tokenizer on.\nGive it some words.")
    return [part for _, part in kept]


class TooSmall(Exception):
    """The vocabulary needs at least args[0] entries."""


def train_processor(texts: Iterable[str], vocab_size: int, algorithm: Algorithm) -> Any:
    """Train SentencePiece (Kudo and Richardson 2018) by its own library, so that it is lossless.

    Nothing is normalised, and a character outside the vocabulary is spelled in bytes.
    """
    import sentencepiece

    sentences = [part.removeprefix(" ") for text in texts for part in parts(text, LONGEST_LINE)]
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


def common_words(texts: Iterable[str], most: int, min_count: int, lowercase: bool) -> list[str]:
    counts = Counter[str]()
    for text in texts:
        pieces = WORDS.pre_tokenize_str(text.lower() if lowercase else text)
        counts.update(word for word, _ in pieces)
    words = [w for w, n in counts.most_common() if n >= min_count and w not in ("\n", "<unk>")]
    if len(words) < 2:
        raise NlmError(
            f"No two words occur {min_count} times each.\n"
            "Give more text, or lower tokenizer.min_count."
        )
    return words[: max(2, most - FIRST_WORD)]


def tokenizer_of(words: Iterable[str]) -> Tokenizer:
    """Build a tokenizer of these words, which lowers a text's letters if none has a capital.

    The start token keeps every text from being empty.
    """
    ids = _numbered(words)
    backend = tokenizers.Tokenizer(models.WordLevel(ids, "<unk>"))
    backend.pre_tokenizer = WORDS
    if all(word == word.lower() for word in ids):
        backend.normalizer = normalizers.Lowercase()
    return _with_specials(backend, SPECIALS).framed("start")


def numerals(count: int) -> Tokenizer:
    """Build a tokenizer for ids whose own is not known: the text "7 12" is the ids 7 and 12."""
    ids = {str(number): number for number in range(count)} | {"<unk>": count}
    backend = tokenizers.Tokenizer(models.WordLevel(ids, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return _with_specials(backend, {"unk_token": "<unk>"})


def are_numerals(tokenizer: Tokenizer) -> bool:
    """Say whether a tokenizer is one of `numerals`, whose tokens stand for no known text."""
    last = tokenizer.vocab_size - 2
    return tokenizer.tokens([0, last]) == ["0", str(last)]
