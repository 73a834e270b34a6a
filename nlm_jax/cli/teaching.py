"""`nlm figure`, `nlm deck`, `nlm worksheet`, `nlm attention`, `nlm explore` and `nlm tokenizer`."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from nlm_jax import console
from nlm_jax.cli import options
from nlm_jax.cli.options import argument, option
from nlm_jax.config.settings import Settings, given, parse_assignments
from nlm_jax.errors import NlmError
from nlm_jax.files import to_json
from nlm_jax.outputs.replacing import output_file

Pair = Annotated[str | None, option("TEXT", "A second text, or a translator's target.")]
PageFile = Annotated[Path, option("FILE.html", "The page.")]

KINDS = "word, character, bpe, unigram, sentencepiece-bpe, byte-bpe or wordpiece."
COLOURS = ("#56B4E9", "#E69F00", "#8FD9C4", "#F0E442", "#CC79A7")  # after Okabe and Ito
MERGES_SHOWN = 20

app = typer.Typer()
tokenizer_app = typer.Typer(
    help="Train a tokenizer, or see how one splits a text.",
    epilog='Example: nlm tokenizer show google-bert/bert-base-uncased "unhappiness"',
    no_args_is_help=True,
)


@options.command(app, 'nlm figure self-attention --text "time flies fast" --out figures')
def figure(
    name: Annotated[str | None, argument("NAME|all", "Without it, they are listed.")] = None,
    out: Annotated[Path, option("DIR", "For the files.")] = Path("figures"),
    text: Annotated[list[str] | None, option("TEXT", "Your own sentence.", "--text")] = None,
    pair: Pair = None,
    model: Annotated[list[str] | None, option("MODEL", "Your own model or run.", "--model")] = None,
    data: Annotated[str | None, option("SOURCE", "Your own corpus.")] = None,
    results: Annotated[str | None, option("DIR", "Your own results of the experiments.")] = None,
    style: Annotated[
        str, option("slide|handout", "A handout also has the figure's note.")
    ] = "slide",
    title: Annotated[str | None, option("TEXT", "Your own title.")] = None,
    no_title: Annotated[bool, typer.Option("--no-title", help="Leave the title off.")] = False,
    assignments: Annotated[
        list[str] | None, option("KEY=VALUE", "Another input, such as layer=3.", "--set")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Draw the lectures' figures as SVG, PNG and PDF, each with its numbers as JSON."""
    from nlm_jax.figures import gallery

    flags = {"text": text, "pair": pair, "model": model, "data": data, "results": results}
    inputs = given(flags) | parse_assignments(assignments or ())
    if "style" in inputs or "title" in inputs:
        raise NlmError("style and title are not inputs.\nUse --style and --title.")
    if title and (no_title or name == "all"):
        raise NlmError("--title names one figure.\nLeave out --no-title, and name the figure.")
    title = "" if no_title else title
    if name is None:
        _print_catalogue(gallery.catalogue(), as_json)
    elif name == "all":
        entries = gallery.save_all(out, inputs, style, titles=title is None)
        drawn = sum("skipped" not in entry for entry in entries)
        console.say(f"{drawn} of {len(entries)} figures are in {out / 'index.html'}")
        if as_json:
            _print_catalogue(entries, as_json)
    else:
        drawing = gallery.figure(name, style=style, title=title, **inputs)
        drawing.save(out)
        console.say(f"The figure is {out / name}.svg, .png and .pdf, with its numbers in .json")
        if frames := drawing.frames:
            console.say(f"It builds up in the frames {frames[0].name} to {frames[-1].name}")
        if as_json:
            print(to_json(drawing.numbers))


@options.command(app, "nlm deck all --out decks")
def deck(
    name: Annotated[str, argument("NAME|all", "kasner, vu or pohland.")],
    out: Annotated[Path, option("DIR", "For the files.")] = Path("decks"),
    text: Annotated[str | None, option("TEXT", "Your own sentence.", "--text")] = None,
    pair: Annotated[str | None, option("TEXT", "Its translation.")] = None,
    model: Annotated[
        list[str] | None, option("MODEL", "Your own model; repeatable, for other kinds.", "--model")
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write a lecture as a PowerPoint file, with speaker's notes."""
    from nlm_jax.teaching.decks import Example, write_decks

    for written in write_decks(name, out, Example(text, pair, model or ()), overwrite):
        if as_json:
            print(to_json(written))


@options.command(app, "nlm worksheet attention --seed 1 --out sheets")
def worksheet(
    topic: Annotated[str, argument("TOPIC", "bpe, attention, masks, positions or beam-search.")],
    seed: Annotated[int, option("N", "Each gives other numbers.")] = 0,
    out: Annotated[Path, option("DIR", "For the files.")] = Path("worksheets"),
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write questions to work by hand, and their key, as two pages to print."""
    from nlm_jax.teaching.worksheets import numbers_of, write_worksheet

    sheet, (questions, key) = write_worksheet(topic, seed, out, overwrite)
    console.say(f"The questions are in {questions}, and the key is in {key}")
    if as_json:
        print(to_json({"topic": topic, "seed": seed} | numbers_of(sheet)))


@options.command(app, 'nlm attention google-bert/bert-base-uncased "It was too tired"')
def attention(
    model: options.ModelArgument,
    text: Annotated[str, argument("TEXT", "Of up to 256 tokens.")],
    pair: Pair = None,
    out: PageFile = Path("attention.html"),
    overwrite: options.Overwrite = False,
    *,
    settings: Settings,
) -> None:
    """Write a page that shows the attention weights of every layer and head."""
    _write_page(model, settings, out, overwrite, lambda loaded: loaded.attention(text, pair))


@options.command(app, 'nlm explore openai-community/gpt2 "The Transformer is"')
def explore(
    model: options.ModelArgument,
    text: Annotated[str, argument("TEXT", "Of up to 32 tokens.")],
    pair: Pair = None,
    out: PageFile = Path("explore.html"),
    overwrite: options.Overwrite = False,
    *,
    settings: Settings,
) -> None:
    """Write a page that follows a model's forward pass step by step, with its numbers."""
    _write_page(model, settings, out, overwrite, lambda loaded: loaded.explore(text, pair))


def _write_page(
    model: str, settings: Settings, out: Path, overwrite: bool, page: Callable[[Any], Any]
) -> None:
    from nlm_jax.api.model import load

    with output_file(out, (".html", ".htm"), overwrite):
        page(load(model, settings=settings)).save(out)
    console.say(f"Open {out} in a browser.")


def _print_catalogue(entries: list[dict[str, Any]], as_json: bool) -> None:
    topic = None
    for entry in entries:
        if as_json:
            print(to_json(entry))
            continue
        if entry["topic"] != topic:
            print(topic := entry["topic"])
        takes = f" [{', '.join(entry['inputs'])}]" if entry["inputs"] else ""
        print(f"  {entry['name']:<24} {entry['about']}{takes}")


@options.command(
    tokenizer_app,
    "nlm tokenizer train bpe --data book.txt --vocab-size 1000 --out tok",
    options.FOR_A_CORPUS,
)
def train(
    kind: Annotated[str, argument("KIND", KINDS)],
    data: Annotated[list[str], option("SOURCE", "A file or a glob; repeatable.")],
    vocab_size: Annotated[int, option("N", "With the special tokens.")],
    out: Annotated[Path, option("DIR", "A new folder.")],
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


@options.command(tokenizer_app, 'nlm tokenizer show openai-community/gpt2 "unhappiness"')
def show(
    tokenizer: Annotated[str, argument("TOKENIZER", "A tokenizer's folder, or any MODEL.")],
    texts: Annotated[list[str], argument("TEXT", "Texts.")],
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
