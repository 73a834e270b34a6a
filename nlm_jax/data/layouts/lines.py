"""A corpus as lines of tokens, for the models whose context ends with a sentence."""

import itertools
from collections.abc import Iterator

from nlm_jax.data.batching.token_cache import Run, TokenFile, cached_tokens
from nlm_jax.data.layouts.corpus import Corpus
from nlm_jax.tokenizers import Tokenizer

PIECES_AT_ONCE = 1024


def tokenised_lines(corpus: Corpus, span: range, tokenizer: Tokenizer, framed: bool) -> TokenFile:
    """Make a document of each filled line: with its frame, or with only its known words."""
    before, after = tokenizer.frame if framed else ([], [])
    dropped = None if framed else tokenizer.unknown_id

    def runs() -> Iterator[Run]:
        pieces = _pieces(corpus, span)
        has_begun = False
        while some := list(itertools.islice(pieces, PIECES_AT_ONCE)):
            encoded = tokenizer.encode_bare(text for text, _ in some)
            for (_, begins), ids in zip(some, encoded, strict=True):
                if begins and has_begun:
                    yield after, False
                has_begun = True
                known = [i for i in ids if i != dropped]
                yield before + known if begins else known, begins
        if has_begun:
            yield after, False

    key = "lines", corpus.fingerprint, span, tokenizer.fingerprint(), framed
    return cached_tokens(key, runs(), tokenizer.vocab_size)


def _pieces(corpus: Corpus, span: range) -> Iterator[tuple[str, bool]]:
    """Yield each piece of text, and whether it begins a line. A long line has several."""
    begins = True
    for passage in corpus.passages(span):
        begins |= passage.first
        for number, piece in enumerate(passage.text.split("\n")):
            begins |= number > 0
            if piece.strip():
                yield piece.strip(), begins
                begins = False
