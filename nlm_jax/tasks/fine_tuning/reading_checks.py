"""Whether the encoder can read the user's texts: their script, and their length."""

from collections.abc import Sequence
from typing import NamedTuple

from nlm_jax.data.layouts.examples import Example
from nlm_jax.errors import NlmError, excerpt
from nlm_jax.hub import ModelSpec
from nlm_jax.tasks.fine_tuning.sequence import Documents, Sequences
from nlm_jax.tasks.fine_tuning.split import Split

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SAMPLED_ROWS, SAMPLED_CHARACTERS = 500, 2000
UNREADABLE = 1 / 3  # of the characters, from which training stops
NOTABLE = 0.05  # of the characters that are unknown, or the texts that are cut
READ_THE_END = (
    "If a text's end says more than its start, as a review's verdict does, add "
    "--set data.truncation_side=left."
)


class Unknown(NamedTuple):
    """Shares of the characters, since one unknown token can stand for a whole Thai sentence."""

    share: float
    beyond_ascii: float
    worst: Example


def unknown_characters(start: ModelSpec, examples: Sequence[Example]) -> Unknown:
    sample = examples[:: 1 + len(examples) // SAMPLED_ROWS]
    texts = [" ".join(example.texts)[:SAMPLED_CHARACTERS] for example in sample]
    tokenizer, lost = start.tokenizer, []
    for text, tokens in zip(texts, tokenizer.locate_all((t,) for t in texts), strict=True):
        is_unknown = tokens.ids[tokens.first :][: len(tokens.spans)] == tokenizer.unknown_id
        lost.append("".join(text[begin:end] for begin, end in tokens.spans[is_unknown]))
    total = max(1, sum(len("".join(text.split())) for text in texts))
    foreign = [sum(not character.isascii() for character in some) for some in lost]
    worst = sample[foreign.index(max(foreign))]
    return Unknown(sum(map(len, lost)) / total, sum(foreign) / total, worst)


def other_model(start: ModelSpec) -> str:
    if start.name == MULTILINGUAL:
        return "Give a --model that was trained on this language"
    return f"Add --model {MULTILINGUAL}, which reads some hundred languages"


def check_readable(start: ModelSpec, unknown: Unknown) -> None:
    if start.is_trained and unknown.beyond_ascii > UNREADABLE:
        raise NlmError(
            f"{start.name} cannot read these texts: {unknown.share:.0%} of their characters are "
            f"not in its vocabulary, as in {unknown.worst.place}: "
            f"{excerpt(unknown.worst.texts[-1], 40)}.\n{other_model(start)}."
        )


def warnings(start: ModelSpec, unknown: Unknown, train: Split, length: int) -> list[str]:
    found = []
    if unknown.share >= NOTABLE:
        found.append(
            f"About {unknown.share:.0%} of the texts' characters are not in the vocabulary, so "
            "the model cannot see them." + f" {other_model(start)}." * start.is_trained
        )
    if (cut := train.truncated.mean()) >= NOTABLE:
        remedy = f" {READ_THE_END}" if could_keep_the_end(start, train) else ""
        found.append(
            f"{cut:.0%} of the texts are cut at {length} tokens, and the model never sees the rest."
            + remedy
        )
    return found


def could_keep_the_end(start: ModelSpec, split: Split) -> bool:
    could = isinstance(split, Sequences) and not isinstance(split, Documents)
    could = could and start.tokenizer.truncation_side == "right"
    return could and bool(split.truncated.mean() >= NOTABLE)
