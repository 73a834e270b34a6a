"""The lectures' figures by name: what each takes, drawing one, and drawing them all."""

import inspect
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nlm_jax import console
from nlm_jax.arguments import checked_texts
from nlm_jax.config.settings import given
from nlm_jax.errors import NlmError, Unavailable, excerpt, listing, suggestion
from nlm_jax.figures.drawing import STYLES, Drawing, Sheet, slide, styled
from nlm_jax.figures.lectures import (
    attention,
    bert,
    bert_heads,
    measured,
    positions,
    published,
    recurrent_diagrams,
    running_example,
    self_attention,
    stream,
    tokenization,
    transformer_diagrams,
    worked,
)
from nlm_jax.files import write_text
from nlm_jax.report.pages import render

TOPICS = {
    "Worked examples": [worked],
    "Tokenization": [tokenization],
    "Before the Transformer": [recurrent_diagrams],
    "Attention": [attention, self_attention],
    "Positions": [positions],
    "The Transformer": [transformer_diagrams, stream],
    "The running example": [running_example],
    "BERT": [bert, bert_heads],
    "Published tables": [published],
    "Measured comparisons": [measured],
}
FIGURES: dict[str, Callable[..., Sheet]] = {
    name.replace("_", "-"): draw
    for modules in TOPICS.values()
    for module in modules
    for name, draw in vars(module).items()
    if inspect.isfunction(draw) and draw.__annotations__.get("return") is Sheet
}
LONGEST_TEXT = 400
MOST_TEXTS = 24
LONGEST_SIDE = 12
LARGEST = 1024
# These are whole numbers, even where the default is None.
COUNTED = ("layer", "head", "heads", "steps")


def figure(
    name: str, /, *, style: str = "slide", title: str | None = None, **inputs: Any
) -> Drawing:
    """Draw one of the lectures' figures.

    - `style` is "slide", which is 16:9, or "handout", which also has the figure's note.
    - `title` replaces the figure's own title, and "" leaves it off.
    - `inputs`, such as `text` and `model`, take the place of the lecture's example.
    """
    if style not in STYLES:
        raise NlmError(f"{style} is not a style.\nGive one of {listing(STYLES)}.")
    return _drawn(name, inputs, partial(STYLES[style], title=title and _text(title, "title")))


def without_words(name: str, **inputs: Any) -> Drawing:
    """Draw a figure as a slide whose title and origin are left for a deck to write as text."""
    return _drawn(name, inputs, partial(slide, title=None, has_words=False))


def _drawn(name: str, inputs: Mapping[str, Any], lay_out: Callable[..., Drawing]) -> Drawing:
    if name not in FIGURES:
        raise NlmError(f"{name} is not a figure. {suggestion(name, FIGURES)}")
    usual = inputs_of(name)
    if unknown := inputs.keys() - usual.keys():
        takes = f"It takes {listing(usual)}." if usual else "It takes no input."
        raise NlmError(f"{name} has no use for {listing(sorted(unknown))}.\n{takes}")
    checked = {key: _like(usual[key], value, key) for key, value in given(inputs).items()}
    try:
        with styled():
            return lay_out(name, FIGURES[name](**checked))
    except (LookupError, TypeError, AttributeError) as error:
        if not checked.get("results"):
            raise
        raise NlmError(
            f"The result for {name} in {checked['results']} is not as its experiment records it "
            f"({error!r}).\nRun the experiment again."
        ) from error


def inputs_of(name: str) -> dict[str, Any]:
    """Return a figure's inputs with their defaults."""
    return {key: own.default for key, own in inspect.signature(FIGURES[name]).parameters.items()}


def catalogue() -> list[dict[str, Any]]:
    return [
        {"name": name, "topic": topic, "about": draw.__doc__, "inputs": list(inputs_of(name))}
        for topic, modules in TOPICS.items()
        for name, draw in FIGURES.items()
        if inspect.getmodule(draw) in modules
    ]


def save_all(
    folder: Path, inputs: Mapping[str, Any], style: str = "slide", titles: bool = True
) -> list[dict[str, Any]]:
    """Save every figure. Return the catalogue, with each title and note or why it was `skipped`."""
    if others := inputs.keys() - {"results"}:
        raise NlmError(f"Figures differ in what {listing(others)} means.\nName one, and not all.")
    folder.mkdir(parents=True, exist_ok=True)
    entries = catalogue()
    for number, entry in enumerate(entries, start=1):
        try:
            own = inputs if "results" in entry["inputs"] else {}
            drawing = figure(entry["name"], style=style, title=None if titles else "", **own)
        except Unavailable as error:
            entry["skipped"] = str(error).partition("\n")[0]
        else:
            drawing.save(folder)
            frames = [frame.title for frame in drawing.frames]
            entry |= {"title": drawing.title, "note": drawing.note, "frames": frames}
        skipped = f" is skipped: {entry['skipped']}" if "skipped" in entry else ""
        console.say(f"{number}/{len(entries)}  {entry['name']}{skipped}")
    index = render("gallery", topics=list(TOPICS), entries=entries, folder="")
    write_text(folder / "index.html", index)
    return entries


def _like(default: Any, value: Any, key: str) -> Any:
    """Convert a value, which from a command line is text, to the type of its default."""
    if isinstance(default, int) or key in COUNTED:
        if not (str(value).isdecimal() and 1 <= int(value) <= LARGEST):
            raise NlmError(f"{key} is {value!r}.\nGive a whole number from 1 to {LARGEST:,}.")
        return int(value)
    if isinstance(default, np.ndarray):
        return _numbers(value, default, key)
    values = list(value) if isinstance(value, list | tuple) else [value]
    most = MOST_TEXTS if isinstance(default, tuple) else 1
    if not 1 <= len(values) <= most:
        wanted = "one" if most == 1 else f"1 to {most}"
        raise NlmError(f"{key} is given {len(values)} times.\nThis figure takes {wanted}.")
    if key in ("text", "pair", "word"):
        values = [_text(words, key) for words in values]
    return tuple(values) if isinstance(default, tuple) else values[0]


def _text(words: Any, key: str) -> str:
    if not isinstance(words, str):
        raise NlmError(f"{key} is {excerpt(repr(words))}.\nGive the {key} itself, as a string.")
    checked_texts([words])
    if not words.strip() or len(words) > LONGEST_TEXT:
        raise NlmError(f"{excerpt(words)} does not fit.\nGive 1 to {LONGEST_TEXT} characters.")
    return words


def _numbers(value: Any, default: np.ndarray, key: str) -> np.ndarray:
    try:
        array = np.array(json.loads(value) if isinstance(value, str) else value, float)
    except (TypeError, ValueError):
        array = np.empty(0)
    fits = array.ndim == default.ndim and array.size and max(array.shape) <= LONGEST_SIDE
    if not (fits and (np.abs(array) < 1e6).all()):
        raise NlmError(
            f"{key} is {excerpt(str(value))}.\nGive numbers under a million, up to {LONGEST_SIDE} "
            f"each way, as in {default.tolist()}."
        )
    return array
