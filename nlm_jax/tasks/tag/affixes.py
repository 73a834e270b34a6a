"""Letting a tagger learn spans that begin or end inside a word."""

import re
from collections import Counter
from collections.abc import Sequence

from nlm_jax import console
from nlm_jax.data.layouts.examples import Example
from nlm_jax.errors import listing
from nlm_jax.tasks.tag.rows import word_spans
from nlm_jax.tokenizers import Tokenizer, adapting
from nlm_jax.tokenizers.encoded import Located
from nlm_jax.tokenizers.scripts import UNSPACED

USUAL = 0.01  # of the spans. Fewer that cut a word are more likely slips than a language's ways.


def suited_to_script(tokenizer: Tokenizer, examples: Sequence[Example]) -> Tokenizer:
    """Make each character a word, if the file has tagged a script without spaces in that way."""
    texts = [example.texts[0] for example in examples]
    runs = (len(run) for text in texts for run in re.findall(f"[{UNSPACED}]+", text))
    if max(runs, default=0) == 1 and sum(not text.isascii() for text in texts) > len(texts) / 2:
        return adapting.by_characters(tokenizer)
    return tokenizer


def cutting_at_spans(
    tokenizer: Tokenizer, examples: Sequence[Example], located: Sequence[Located]
) -> Tokenizer | None:
    """Return a tokenizer that cuts words where the spans do, unless this one does so already."""
    prefixes, suffixes, spans = Counter[str](), Counter[str](), 0
    for example, tokens in zip(examples, located, strict=True):
        (text,) = example.texts
        spans += len(example.label.entities)
        words = word_spans(tokens).tolist() if tokens.begins_word.any() else []
        for start, end, _ in example.label.entities:
            prefixes.update(text[first:start] for first, last in words if first < start < last)
            suffixes.update(text[end:last] for first, last in words if first < end < last)
    if prefixes.total() + suffixes.total() <= USUAL * spans:
        return None
    first, last = (
        [affix for affix, _ in counts.most_common(adapting.MOST_AFFIXES)]
        for counts in (prefixes, suffixes)
    )
    shown = [*(f"{affix}-" for affix in first), *(f"-{affix}" for affix in last)]
    console.say(f"Spans begin or end inside words, so these are tagged apart: {listing(shown)}.")
    return adapting.cutting(tokenizer, first, last)
