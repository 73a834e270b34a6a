"""`nlm figure`, `nlm attention` and `nlm explore`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from nlm_jax import console
from nlm_jax.cli import options
from nlm_jax.config.settings import Settings, given, parse_assignments
from nlm_jax.errors import NlmError
from nlm_jax.files import to_json
from nlm_jax.outputs.replacing import output_file

Pair = Annotated[
    str | None, typer.Option(metavar="TEXT", help="A second text, or a translator's target.")
]
PageFile = Annotated[Path, typer.Option(metavar="FILE.html", help="The page.")]

app = typer.Typer()


@options.command(app, 'nlm figure self-attention --text "time flies fast" --out figures')
def figure(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME|all", help="Without it, they are listed.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the files.")] = Path("figures"),
    text: Annotated[
        list[str] | None, typer.Option("--text", metavar="TEXT", help="Your own sentence.")
    ] = None,
    pair: Pair = None,
    model: Annotated[
        list[str] | None, typer.Option("--model", metavar="MODEL", help="Your own model or run.")
    ] = None,
    data: Annotated[str | None, typer.Option(metavar="SOURCE", help="Your own corpus.")] = None,
    results: Annotated[
        str | None, typer.Option(metavar="DIR", help="Your own results of the experiments.")
    ] = None,
    style: Annotated[
        str, typer.Option(metavar="slide|handout", help="A handout also has the figure's note.")
    ] = "slide",
    title: Annotated[str | None, typer.Option(metavar="TEXT", help="Your own title.")] = None,
    no_title: Annotated[bool, typer.Option("--no-title", help="Leave the title off.")] = False,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Another input, such as layer=3."),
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


@options.command(app, 'nlm attention google-bert/bert-base-uncased "It was too tired"')
def attention(
    model: options.ModelArgument,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="Of up to 256 tokens.")],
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
    text: Annotated[str, typer.Argument(metavar="TEXT", help="Of up to 32 tokens.")],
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
