"""The flags that several commands share, and the decorator that adds them to a command."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from nlm_jax.cli.printing import short_errors
from nlm_jax.config.settings import given, parse_assignments
from nlm_jax.errors import NlmError
from nlm_jax.tasks import TASK_NAMES

SOURCE = (
    "A file, a glob, a folder, tfds:... or hf://... Give several to join labelled files, to mix "
    "them for lm, mlm or denoise, or as two parallel ones for translate."
)

TASKS = f"{', '.join(TASK_NAMES[:-1])} or {TASK_NAMES[-1]}"


def argument(metavar: str, about: str) -> Any:
    return typer.Argument(metavar=metavar, help=about)


def option(metavar: str, about: str, *flags: str) -> Any:
    """Describe a flag that takes a value. Without `flags`, it is named after its parameter."""
    return typer.Option(*flags, metavar=metavar, help=about)


def _reading(kind: Any, flag: str, metavar: str | None, about: str) -> Any:
    info = typer.Option(flag, metavar=metavar, help=about, rich_help_panel="Reading a file")
    return Annotated[kind | None, info]


Task = Annotated[str, argument("TASK|FILE.toml", f"{TASKS}, or an experiment.")]
Start = Annotated[str | None, option("MODEL", "The model or preset to start from.", "--model")]
Data = Annotated[list[str] | None, option("SOURCE", SOURCE)]
EvalData = Annotated[list[str] | None, option("SOURCE", "Without it, a tenth is held out.")]
DataRoot = Annotated[Path | None, option("DIR", "Where a TOML file's paths start.")]
ModelArgument = Annotated[
    str, argument("MODEL", "A Hugging Face name, a model or run folder, or RUN@STEP.")
]
Texts = Annotated[list[str] | None, argument("TEXT", "Texts.")]
Input = Annotated[list[str] | None, option("SOURCE", "Take the texts from a file.", "--input")]
Set = Annotated[
    list[str] | None, option("KEY=VALUE", "Change a setting, such as train.epochs=2.", "--set")
]
Labels = Annotated[list[str] | None, option("A,B,C", "Classes to choose among, with no training.")]
Descriptions = Annotated[str | None, option("FILE", "Each class, with what it is about.")]
MaxNovelty = Annotated[float | None, option("P", "Give no label to a text stranger than this.")]
MinConfidence = Annotated[float | None, option("P", "Give no label where the score is under this.")]
Precision = Annotated[str, option("KIND", "float32, bfloat16 or auto.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace a file that is not an earlier output.")
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON, one object a line.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")]


# Each flag sets the `data` key of its name.
READING = {
    "text": _reading(
        list[str],
        "--text",
        "COLUMN",
        "The text's column, by name or number from 1. Twice for a pair.",
    ),
    "label": _reading(list[str], "--label", "COLUMN", "The label's column."),
    "group": _reading(
        str, "--group", "COLUMN", "Rows that share its value stay on one side of a split."
    ),
    "skip_bad_rows": _reading(bool, "--skip-bad-rows", None, "Report bad rows and leave them out."),
    "encoding": _reading(str, "--encoding", "NAME", "Such as utf-8 or cp1250."),
    "delimiter": _reading(
        str, "--delimiter", "NAME", "comma, semicolon, tab, pipe, none or a character."
    ),
    "header": _reading(bool, "--header/--no-header", None, "Whether a row names the columns."),
    "quoted": _reading(bool, "--quoted/--no-quoted", None, "Whether quotes enclose cells."),
    "decimal": _reading(str, "--decimal", "MARK", "point or comma, in scores."),
}
FOR_TRAINING = tuple(READING)
FOR_SCORING = tuple(name for name in READING if name != "group")
FOR_CLASSES = tuple(name for name in READING if name != "decimal")
FOR_TEXTS = ("text", "encoding", "delimiter", "header", "quoted")
FOR_A_CORPUS = ("text", "skip_bad_rows", "encoding")


def command(
    app: typer.Typer, example: str, reading: Sequence[str] = (), name: str | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that adds a command to `app`, with short errors and a --debug flag.

    A parameter named `settings` stands for the `reading` flags and --set, and receives the
    settings that all the command's flags make.
    """

    def register(function: Callable[..., None]) -> Callable[..., None]:
        own = inspect.signature(function).parameters
        parameters = []
        for parameter in own.values():
            if parameter.name == "settings":
                parameters += [_flag(flag, READING[flag]) for flag in reading]
                parameters.append(_flag("assignments", Set))
            else:
                parameters.append(parameter)
        parameters.append(_flag("debug", Debug, default=False))

        @functools.wraps(function)
        def run(**arguments: Any) -> None:
            with short_errors(arguments["debug"]):
                if "settings" in own:
                    arguments["settings"] = _settings_from(arguments, reading)
                function(**{key: arguments[key] for key in own})

        # Typer reads a command's flags from these two.
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return app.command(name, epilog=f"Example: {example}")(run)

    return register


def _flag(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=default, annotation=annotation)


def _settings_from(arguments: Mapping[str, Any], reading: Sequence[str]) -> dict[str, Any]:
    """Return the settings that the flags stand for, and those of --set, which win over them."""
    flags = {f"data.{name}": arguments[name] for name in reading}
    *earlier, flags["data.label"] = flags.get("data.label") or [None]
    if earlier:
        raise NlmError(
            "--label is given more than once, and a model learns one column.\nFor a column of 0 "
            """and 1 for each class, give --set 'data.label_columns=["sport", "news"]'."""
        )
    flags["data.text"] = flags.get("data.text") or None
    flags["decode.explain"] = arguments.get("explain") or None
    flags["decode.min_confidence"] = arguments.get("min_confidence")
    flags["decode.max_novelty"] = arguments.get("max_novelty")
    flags["data.descriptions"] = arguments.get("descriptions")
    flags["train.branch"] = arguments.get("branch")
    if labels := arguments.get("labels"):
        flags["decode.labels"] = [label.strip() for label in ",".join(labels).split(",")]
    return given(flags) | parse_assignments(arguments["assignments"] or ())


def source_from(sources: list[str] | None) -> str | list[str] | None:
    return sources[0] if sources and len(sources) == 1 else sources or None
