"""The flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from nlm_jax.config.settings import given, parse_assignments
from nlm_jax.errors import NlmError
from nlm_jax.tasks import TASK_NAMES


def _reading(flag: str, metavar: str | None, about: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=about, rich_help_panel="Reading a file")


SOURCE = (
    "A file, a glob, a folder, tfds:... or hf://... Give several to mix them for lm or mlm, "
    "or two parallel ones for translate."
)

TASKS = f"{', '.join(TASK_NAMES[:-1])} or {TASK_NAMES[-1]}"

Task = Annotated[str, typer.Argument(metavar="TASK|FILE.toml", help=f"{TASKS}, or an experiment.")]
Start = Annotated[
    str | None, typer.Option("--model", metavar="MODEL", help="The model or preset to start from.")
]
Data = Annotated[list[str] | None, typer.Option(metavar="SOURCE", help=SOURCE)]
EvalData = Annotated[
    list[str] | None, typer.Option(metavar="SOURCE", help="Without it, a tenth is held out.")
]
DataRoot = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where a TOML file's paths start.")
]
ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A Hugging Face name, a model or run folder, or RUN@STEP."
    ),
]
Texts = Annotated[list[str] | None, typer.Argument(metavar="TEXT", help="Texts.")]
Input = Annotated[
    list[str] | None, typer.Option("--input", metavar="SOURCE", help="Take the texts from a file.")
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as train.epochs=2."),
]
Labels = Annotated[
    list[str] | None,
    typer.Option(metavar="A,B,C", help="Classes for an NLI model to choose among."),
]
MinConfidence = Annotated[
    float | None, typer.Option(metavar="P", help="Give no label where the score is under this.")
]
Precision = Annotated[str, typer.Option(metavar="KIND", help="float32, bfloat16 or auto.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace a file that is not an earlier output.")
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON, one object a line.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")]

Text = Annotated[
    list[str] | None,
    _reading("--text", "COLUMN", "The text's column, by name or number from 1. Twice for a pair."),
]
Label = Annotated[list[str] | None, _reading("--label", "COLUMN", "The label's column.")]
Group = Annotated[
    str | None,
    _reading("--group", "COLUMN", "Rows that share its value stay on one side of a split."),
]
SkipBadRows = Annotated[
    bool, _reading("--skip-bad-rows", None, "Report bad rows and leave them out.")
]
Encoding = Annotated[str | None, _reading("--encoding", "NAME", "Such as utf-8 or cp1250.")]
Delimiter = Annotated[
    str | None, _reading("--delimiter", "NAME", "comma, semicolon, tab, pipe, none or a character.")
]
Header = Annotated[
    bool | None, _reading("--header/--no-header", None, "Whether a row names the columns.")
]
Quoted = Annotated[
    bool | None, _reading("--quoted/--no-quoted", None, "Whether quotes enclose cells.")
]
Decimal = Annotated[str | None, _reading("--decimal", "MARK", "point or comma, in scores.")]

READING = ("text", "label", "skip_bad_rows", "encoding", "delimiter", "header", "quoted", "decimal")


def source_from(sources: list[str] | None) -> str | list[str] | None:
    return sources[0] if sources and len(sources) == 1 else sources or None


def settings_from(context: typer.Context) -> dict[str, Any]:
    """The reading flags, each of which is a `data` key, and then --set, which wins over them."""
    flags = {f"data.{name}": context.params.get(name) for name in READING}
    *earlier, flags["data.label"] = flags["data.label"] or [None]
    if earlier:
        raise NlmError(
            "--label is given more than once, and a model learns one column.\nFor a column of 0 "
            """and 1 for each class, give --set 'data.label_columns=["sport", "news"]'."""
        )
    flags["data.text"] = flags["data.text"] or None
    flags["data.skip_bad_rows"] = flags["data.skip_bad_rows"] or None
    flags["decode.explain"] = context.params.get("explain") or None
    flags["decode.min_confidence"] = context.params.get("min_confidence")
    flags["data.group"] = context.params.get("group")
    flags["train.branch"] = context.params.get("branch")
    if labels := context.params.get("labels"):
        flags["decode.labels"] = [label.strip() for label in ",".join(labels).split(",")]
    return given(flags) | parse_assignments(context.params.get("assignments") or ())
