"""`nlm tokenizer train` and `nlm tokenizer show`."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from nlm_jax import console
from nlm_jax.cli import options
from nlm_jax.config.settings import Settings
from nlm_jax.files import to_json

KINDS = "word, character, bpe, unigram, sentencepiece-bpe, byte-bpe or wordpiece."
COLOURS = ("#56B4E9", "#E69F00", "#8FD9C4", "#F0E442", "#CC79A7")  # after Okabe and Ito
MERGES_SHOWN = 20

app = typer.Typer(
    help="Train a tokenizer, or see how one splits a text.",
    epilog='Example: nlm tokenizer show google-bert/bert-base-uncased "unhappiness"',
    no_args_is_help=True,
)


@options.command(
    app, "nlm tokenizer train bpe --data book.txt --vocab-size 1000 --out tok", options.FOR_A_CORPUS
)
def train(
    kind: Annotated[str, typer.Argument(metavar="KIND", help=KINDS)],
    data: Annotated[
        list[str], typer.Option(metavar="SOURCE", help="A file or a glob; repeatable.")
    ],
    vocab_size: Annotated[int, typer.Option(metavar="N", help="With the special tokens.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")],
    cross_spaces: Annotated[
        bool, typer.Option("--cross-spaces", help="Let bpe merge across words.")
    ] = False,
    *,
    settings: Settings,
    as_json: options.Json = False,
) -> None:
    """Train a tokenizer. For bpe, print the first merges with their counts."""
    from nlm_jax.api.tokenizing import TRACE, train_on_files

    tokenizer, merges = train_on_files(kind, data, vocab_size, out, cross_spaces, settings)
    if as_json:
        print(to_json({"vocab_size": tokenizer.vocab_size, "merges": merges}))
    else:
        for number, merge in enumerate(merges[:MERGES_SHOWN], start=1):
            left, right, token = map(console.visible, (*merge["pair"], merge["token"]))
            print(f"{number:>3}  {f'({left}, {right})':<20} {merge['count']:>9,} times  {token}")
    trace = f", and every merge in {out / TRACE}" if merges else ""
    console.say(f"A vocabulary of {tokenizer.vocab_size:,} tokens is in {out}{trace}")


@options.command(app, 'nlm tokenizer show openai-community/gpt2 "unhappiness"')
def show(
    tokenizer: Annotated[
        str, typer.Argument(metavar="TOKENIZER", help="A tokenizer's folder, or any MODEL.")
    ],
    texts: Annotated[list[str], typer.Argument(metavar="TEXT", help="Texts.")],
    as_json: options.Json = False,
) -> None:
    """Show the tokens of texts in colour, and their ids."""
    from nlm_jax.api.tokenizing import split_texts

    for split in split_texts(tokenizer, texts):
        if as_json:
            print(to_json(split))
        else:
            _print_tokens(split["tokens"])
            print(f"{len(split['ids'])} token(s):", *split["ids"])


def _print_tokens(tokens: Sequence[str]) -> None:
    """Print the tokens in colour, with spaces between them for where there is no colour."""
    coloured = zip(map(console.visible, tokens), itertools.cycle(COLOURS))
    line = Text(" ").join(Text(token, f"black on {colour}") for token, colour in coloured)
    Console().print(line, soft_wrap=True)
