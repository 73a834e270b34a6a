"""What BERT is pre-trained on: spans of whole sentences, alone or each with one that may follow."""

import itertools
import re
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from nlm_jax.data.batching.token_cache import Run, TokenFile, cached_tokens
from nlm_jax.data.layouts.corpus import Corpus, Passage
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.encoded import no_room
from nlm_jax.tokenizers.scripts import PART, parts

FOLLOWS, IS_RANDOM, ALONE = 0, 1, -1  # the first two as BERT's head numbers them
SENTENCES_AT_ONCE = 512
FEWEST_STAND_INS = 16  # that a random second span is drawn from
TRIES = 4  # to find one in another document
END_OF_DOCUMENT = ""
# A full stop may end an abbreviation, so the words on both sides of it are looked at too.
STOP = re.compile(r"""(?<!\w)\w*+(?<![.!?])[.!?]++["'”’)]*(?= +["'“‘(]*(\w\w|[IA] ))|[。！？]+""")  # noqa: RUF001


class Text(NamedTuple):
    """Sentences end to end. An empty one follows each document."""

    tokens: TokenFile
    word_starts: TokenFile | None  # 1 at each token that begins a word


class Drawn(NamedTuple):
    ids: Int[np.ndarray, " tokens"]
    types: Int[np.ndarray, " tokens"]
    begins_word: Bool[np.ndarray, " tokens"]
    order: int  # FOLLOWS, IS_RANDOM or ALONE


def tokenised(corpus: Corpus, span: range, tokenizer: Tokenizer, whole_words: bool) -> Text:
    """Tokenise a part of a corpus by sentences, or find its tokens in the cache."""

    def runs(flags: bool) -> Iterator[Run]:
        rest = sentences(corpus.passages(span), corpus.has_records)
        while some := list(itertools.islice(rest, SENTENCES_AT_ONCE)):
            found: Iterable = tokenizer.encode_bare(some)
            if flags:
                found = (tokens.begins_word for tokens in tokenizer.locate_all(zip(some)))
            for text, values in zip(some, found, strict=True):
                if len(values) or text == END_OF_DOCUMENT:
                    yield values, True

    key = "mlm", corpus.fingerprint, span, tokenizer.fingerprint()
    tokens = cached_tokens(key, runs(False), tokenizer.vocab_size)
    return Text(tokens, cached_tokens((*key, "words"), runs(True), 2) if whole_words else None)


def sentences(passages: Iterable[Passage], has_records: bool) -> Iterator[str]:
    """Yield each sentence with the space before it, and END_OF_DOCUMENT after each document.

    A document ends with a record, a file or a blank line. A line's end also ends a sentence, as in
    BERT's own format.
    """
    space = ""
    for line in _lines(passages):
        if line is None or not (has_records or line.strip()):
            if space:
                yield END_OF_DOCUMENT
            space = ""
        elif line.strip():
            for sentence in _split(space + line.strip()):
                yield from parts(sentence, PART)
            space = " "


def _lines(passages: Iterable[Passage]) -> Iterator[str | None]:
    """Yield each line, and None after each record or file."""
    rest = ""
    for text, first in passages:
        if first:
            yield from (rest, None)
            rest = ""
        elif len(rest) > 100 * PART:  # A corpus may be one line.
            yield rest
            rest = ""
        *lines, rest = (rest + text).split("\n")
        yield from lines
    yield from (rest, None)


def _split(line: str) -> Iterator[str]:
    start = 0
    for stop in STOP.finditer(line):
        after = stop[1]
        is_title = re.fullmatch(r"[A-Z][a-z]{0,2}\.", stop[0])  # as "Mr." is
        if after is None or (after.istitle() and not is_title):
            yield line[start : stop.end()]
            start = stop.end()
    if start < len(line):
        yield line[start:]


class Spans:
    """Example i begins with span i. With `pairs`, a span that has a next one gets a second.

    Half of the time that is a random span instead. It is as long as the true one, so that length
    gives nothing away, and so that a batch's shape does not depend on the draw.
    """

    def __init__(self, text: Text, tokenizer: Tokenizer, max_length: int, pairs: bool) -> None:
        self.text = text
        self._before, self._after = tokenizer.frame
        self._between = tokenizer.separators
        frame = len(self._before) + len(self._after)
        capacity = (max_length - frame - len(self._between)) // 2 if pairs else max_length - frame
        if capacity < 2:
            raise no_room(max_length)
        self._lengths, self._documents = _cut(text.tokens.lengths, capacity, pairs)
        self.tokens = int(self._lengths.sum())
        self._starts = self._lengths.cumsum() - self._lengths
        self.is_pair = (np.roll(self._documents, -1) == self._documents) & pairs
        self.is_pair[-1:] = False
        second = np.roll(self._lengths, -1) + len(self._between)
        self.sizes = frame + self._lengths + second * self.is_pair
        self._by_length = np.argsort(self._lengths, kind="stable")
        self._sorted_lengths = self._lengths[self._by_length]

    def draw(self, examples: Iterable[int], generator: np.random.RandomState) -> Iterator[Drawn]:
        ids = self.text.tokens.ids
        flags = None if self.text.word_starts is None else self.text.word_starts.ids
        for example in examples:
            pieces = [self._tokens_of(example, example)]
            order = ALONE
            if self.is_pair[example]:
                second = example + 1 if generator.rand() < 0.5 else self._other(example, generator)
                pieces.append(self._tokens_of(second, example + 1))
                order = FOLLOWS if second == example + 1 else IS_RANDOM
            framed = self._framed([ids[piece] for piece in pieces])
            types = np.zeros(len(framed), np.int8)
            begins = np.ones(len(framed), bool)
            at = len(self._before)
            for number, piece in enumerate(pieces):
                types[at:] = number
                if flags is not None:
                    begins[at + 1 : at + piece.stop - piece.start] = flags[piece][1:]
                at += piece.stop - piece.start + len(self._between)
            yield Drawn(framed, types, begins, order)

    def _tokens_of(self, span: int, at_most_as_long_as: int) -> slice:
        length = min(self._lengths[span], self._lengths[at_most_as_long_as])
        return slice(self._starts[span], self._starts[span] + length)

    def _framed(self, pieces: list[np.ndarray]) -> np.ndarray:
        second = [self._between, pieces[1]] if len(pieces) > 1 else []
        return np.concatenate([self._before, pieces[0], *second, self._after]).astype(np.int32)

    def _other(self, example: int, generator: np.random.RandomState) -> int:
        """Draw a span of about the next one's length, from another document if one is found."""
        length = self._lengths[example + 1]
        low, high = np.searchsorted(self._sorted_lengths, [length, length + 1])
        more = max(0, FEWEST_STAND_INS - (high - low) + 1) // 2
        places = generator.randint(max(0, low - more), min(len(self.sizes), high + more), TRIES)
        found = [span for span in self._by_length[places] if span not in (example, example + 1)]
        elsewhere = [span for span in found if self._documents[span] != self._documents[example]]
        return int((*elsewhere, *found, example + 1)[0])


def _cut(
    lengths: Int[np.ndarray, " sentences"], capacity: int, pairs: bool
) -> tuple[Int[np.ndarray, " spans"], Int[np.ndarray, " spans"]]:
    """Return the length and the document of each span. A sentence over `capacity` gives several."""
    spans, documents = array("i"), array("i")
    start = 0
    for document, end in enumerate(np.flatnonzero(lengths == 0).tolist()):
        of_document = lengths[start:end].tolist()
        start = end + 1
        used = 0
        # A short document is halved, or it would have no pair.
        most = min(capacity, -(-sum(of_document) // 2)) if pairs else capacity
        for length in of_document:
            if used and used + length > most:
                spans.append(used)
                used = 0
            count = -(-length // capacity)
            spans.extend(length * (n + 1) // count - length * n // count for n in range(count - 1))
            used += length - length * (count - 1) // count
        if used:
            spans.append(used)
        documents.extend([document] * (len(spans) - len(documents)))
    return np.array(spans, np.int64), np.array(documents, np.int64)
