"""A lecture as a PowerPoint file: a slide for each frame, with its title as text and its notes."""

import io
import tomllib
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pptx import Presentation
from pptx.dml.color import RGBColor
from pptx.enum.text import MSO_ANCHOR, PP_ALIGN
from pptx.util import Pt

from nlm_jax import console
from nlm_jax.errors import NlmError, Unavailable, listing, suggestion
from nlm_jax.figures import gallery
from nlm_jax.figures.drawing import HEIGHT, MARGIN, ORIGIN_SIZE, ROOM, TITLE_SIZE, WIDTH, Drawing
from nlm_jax.figures.lectures.subjects import START_TOKEN, opened
from nlm_jax.figures.roles import FAINT
from nlm_jax.files import atomically
from nlm_jax.outputs.replacing import output_file
from nlm_jax.report.style import BLUE, INK
from nlm_jax.teaching.lectures import LECTURES, OF_THE_TARGET, WITH_OWN_TEXT, Lecture

OPENING, SECTION, TITLE_ONLY = 0, 2, 5  # layouts of python-pptx's template
DPI = 144


class Example(NamedTuple):
    """The lecturer's own sentence, its translation, and models."""

    text: str | None = None
    pair: str | None = None
    models: Sequence[Any] = ()


class Picture(NamedTuple):
    """One frame of a figure, drawn without its words."""

    title: str
    origin: str
    png: bytes


class Drawn(NamedTuple):
    frames: list[Picture]
    note: str
    uses: list[str]  # which of the lecturer's inputs


def write_decks(
    name: str, folder: Path, example: Example, overwrite: bool = False
) -> list[dict[str, Any]]:
    """Write a lecture's deck, or all three. Return each one's number of slides and its figures."""
    if name not in (*LECTURES, "all"):
        raise NlmError(f"{name} is not a lecture. {suggestion(name, [*LECTURES, 'all'])}")
    example = example._replace(models=tuple(map(opened, example.models)))
    drawn = cache(lambda figure: _drawn(figure, example))
    written = []
    for own in LECTURES if name == "all" else [name]:
        lecture, path = LECTURES[own], folder / f"{own}.pptx"
        with output_file(path, [".pptx"], overwrite):
            figures = {figure: drawn(figure) for figure in lecture.figures}
            deck = _deck(lecture, {figure: found for figure, found in figures.items() if found})
            with atomically(path) as draft:
                deck.save(str(draft))
        console.say(f"{path} has {len(deck.slides)} slides.")
        written.append(
            {
                "name": own,
                "slides": len(deck.slides),
                "figures": {figure: found.uses for figure, found in figures.items() if found},
                "skipped": [figure for figure, found in figures.items() if not found],
            }
        )
    return written


def _drawn(name: str, example: Example) -> Drawn | None:
    """Draw a figure with as much of the lecturer's example as it takes, and say what it cannot."""
    refusals = []
    for inputs in _choices(name, example):
        try:
            drawing = gallery.without_words(name, **inputs)
        except Unavailable as error:
            console.warn(f"{name} is left out: {_first_line(error)}")
            return None
        except NlmError as error:
            if not inputs:
                raise
            refusals.append((inputs, error))
            continue
        lost = [error for tried, error in refusals if "text" in tried and "text" not in inputs]
        if lost:
            console.warn(f"{name} keeps its own sentence: {_first_line(lost[-1])}")
        console.say(f"  {name}")
        frames = [_picture(frame) for frame in (*drawing.frames, drawing)]
        return Drawn(frames, drawing.note, sorted(inputs))
    raise AssertionError("the last choice has no inputs")


def _choices(name: str, example: Example) -> Iterator[dict[str, Any]]:
    """Yield the inputs to try, from all of the example that the figure takes, down to none."""
    usual = gallery.inputs_of(name)
    words: dict[str, Any] = {"text": example.text, "pair": example.pair}
    if name in OF_THE_TARGET.split() and (target := example.pair or example.text):
        words = {"text": f"{START_TOKEN} {target}"}
    if name.startswith("bert-"):  # Its second text is no translation.
        words["pair"] = None
    takes_words = name not in WITH_OWN_TEXT.split()
    words = {key: own for key, own in words.items() if own and key in usual and takes_words}
    # A figure that takes several models compares them, or needs data for them.
    takes_one = "model" in usual and not isinstance(usual["model"], tuple)
    models = [{"model": model} for model in example.models if takes_one]
    for own in [words, {}] if words else [{}]:
        yield from (own | model for model in (*models, {}))


def _picture(frame: Drawing) -> Picture:
    return Picture(frame.title, frame.origin, frame.as_bytes("png", DPI))


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


@cache
def _notes() -> dict[str, dict[str, str]]:
    """Return what each figure `shows`, for those who cannot see it, and what to `say` about it."""
    return tomllib.loads(Path(__file__).with_name("notes.toml").read_text(encoding="utf-8"))


def _deck(lecture: Lecture, figures: dict[str, Drawn]) -> Any:
    deck = Presentation()
    deck.slide_width, deck.slide_height = Pt(WIDTH), Pt(HEIGHT)
    properties = deck.core_properties
    properties.title, properties.comments = lecture.title, lecture.credit
    properties.author = properties.last_modified_by = "nlm_jax"
    _widen_layouts(deck)
    parts = f"Its parts are: {listing(lecture.parts, 10)}."
    _divider(deck, OPENING, lecture.title, lecture.credit, f"{lecture.credit}. {parts}")
    for number, (heading, names) in enumerate(lecture.parts.items(), start=1):
        shown = {name: figures[name] for name in names.split() if name in figures}
        points = "\n".join(drawn.frames[-1].title for drawn in shown.values())
        _divider(deck, SECTION, heading, f"Part {number} of {len(lecture.parts)}", points)
        for name, drawn in shown.items():
            for step, frame in enumerate(drawn.frames, start=1):
                _slide(deck, frame, _notes()[name], drawn.note, step, len(drawn.frames))
    return deck


def _widen_layouts(deck: Any) -> None:
    """Fit the template, which is 4:3, to the slides, so that a slide added later matches them."""
    for page in (deck.slide_master, *deck.slide_layouts):
        for shape in page.placeholders:
            if shape._element.spPr.xfrm is not None:  # The others follow the master.
                shape.left, shape.width = round(shape.left * 4 / 3), round(shape.width * 4 / 3)


def _divider(deck: Any, layout: int, title: str, subtitle: str, notes: str) -> None:
    slide = deck.slides.add_slide(deck.slide_layouts[layout])
    heading, below = slide.placeholders
    _write(heading, title, (3 * MARGIN, 110, ROOM - 4 * MARGIN, 140), 40, BLUE, bold=True)
    heading.text_frame.vertical_anchor = MSO_ANCHOR.BOTTOM  # A second line then grows upward.
    _write(below, subtitle, (3 * MARGIN, 270, ROOM - 4 * MARGIN, 50), 22, FAINT)
    slide.notes_slide.notes_text_frame.text = notes


def _slide(
    deck: Any, frame: Picture, notes: dict[str, str], method: str, step: int, steps: int
) -> None:
    slide = deck.slides.add_slide(deck.slide_layouts[TITLE_ONLY])
    picture = slide.shapes.add_picture(io.BytesIO(frame.png), 0, 0, Pt(WIDTH), Pt(HEIGHT))
    # The figure leaves the title's and the origin's places empty, so its edges are cut off.
    top, bottom = MARGIN + 1.5 * TITLE_SIZE, MARGIN - 3
    picture.crop_top, picture.crop_bottom = top / HEIGHT, bottom / HEIGHT
    picture.top, picture.height = Pt(top), Pt(HEIGHT - top - bottom)
    progress = f" This is step {step} of {steps}." if steps > 1 else ""
    picture.name = "Figure"
    picture._element.nvPicPr.cNvPr.set("descr", f"{frame.title}. {notes['shows']}{progress}")
    _write(
        slide.shapes.title, frame.title, (MARGIN, MARGIN, ROOM, top - MARGIN), TITLE_SIZE, INK, True
    )
    foot = slide.shapes.add_textbox(0, 0, 1, 1)
    _write(foot, frame.origin, (MARGIN, HEIGHT - bottom, ROOM, bottom - 2), ORIGIN_SIZE, FAINT)
    spoken = f"{frame.title}.{progress}\n\n{notes['say']}\n\nAbout the figure: {method}"
    slide.notes_slide.notes_text_frame.text = spoken


def _write(
    shape: Any, text: str, place: Sequence[float], size: float, colour: str, bold: bool = False
) -> None:
    shape.left, shape.top, shape.width, shape.height = map(Pt, place)
    frame = shape.text_frame
    frame.text = text
    frame.word_wrap, frame.vertical_anchor = True, MSO_ANCHOR.TOP
    frame.margin_left = frame.margin_top = frame.margin_bottom = 0
    for line in frame.paragraphs:
        line.alignment = PP_ALIGN.LEFT
        for run in line.runs:
            run.font.size, run.font.bold = Pt(size), bold
            run.font.color.rgb = RGBColor.from_string(colour.removeprefix("#"))
