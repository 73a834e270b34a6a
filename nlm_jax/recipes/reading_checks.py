"""Whether the encoder can read the user's texts: their script and their symbols."""

from typing import NamedTuple

import numpy as np

from nlm_jax.data.layouts.examples import Example
from nlm_jax.errors import NlmError, excerpt
from nlm_jax.hub import ModelSpec
from nlm_jax.tasks.head_rows import HeadRows

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SAMPLED_ROWS, SAMPLED_CHARACTERS = 500, 2000
UNREADABLE = 1 / 3  # of the characters, from which training stops
NOTABLE = 0.05  # of the characters that are unknown, or the texts that are cut


class Unknown(NamedTuple):
    """Shares of the characters, since one unknown token can stand for a whole Thai sentence."""

    share: float
    beyond_ascii: float
    worst: Example


def unknown_characters(spec: ModelSpec, rows: HeadRows) -> Unknown:
    """Measure how much of a sample of the texts is not in the vocabulary."""
    count, tokenizer = len(rows.examples), spec.tokenizer
    sampled = rows.subset(np.arange(0, count, 1 + count // SAMPLED_ROWS))
    sample, lost = sampled.examples, []
    if not (sampled.truncated.any() or (sampled.encoded.ids == tokenizer.unknown_id).any()):
        return Unknown(0.0, 0.0, sample[0])
    # Only the tokens' places in the texts show how many characters each stands for.
    texts = [" ".join(example.texts)[:SAMPLED_CHARACTERS] for example in sample]
    for text, tokens in zip(texts, tokenizer.locate_all((t,) for t in texts), strict=True):
        is_unknown = tokens.ids[tokens.first :][: len(tokens.spans)] == tokenizer.unknown_id
        lost.append("".join(text[begin:end] for begin, end in tokens.spans[is_unknown]))
    total = max(1, sum(len("".join(text.split())) for text in texts))
    foreign = [sum(not character.isascii() for character in some) for some in lost]
    worst = sample[foreign.index(max(foreign))]
    return Unknown(sum(map(len, lost)) / total, sum(foreign) / total, worst)


def other_model(spec: ModelSpec) -> str:
    if spec.name == MULTILINGUAL:
        return "Give a --model that was trained on this language"
    return f"Add --model {MULTILINGUAL}, which reads some hundred languages"


def check_readable(spec: ModelSpec, unknown: Unknown) -> None:
    if spec.is_trained and unknown.beyond_ascii > UNREADABLE:
        raise NlmError(
            f"{spec.name} cannot read these texts: {unknown.share:.0%} of their characters are "
            f"not in its vocabulary, as in {unknown.worst.place}: "
            f"{excerpt(unknown.worst.texts[-1], 40)}.\n{other_model(spec)}."
        )
