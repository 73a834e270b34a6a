"""The commands for mending a file's labels, and for shipping a model."""

from pathlib import Path
from typing import Annotated

import typer

from nlm_jax import console, heap
from nlm_jax.cli import options, printing
from nlm_jax.errors import excerpts
from nlm_jax.files import to_json

app = typer.Typer()
SHOWN = 10  # suspects


@app.command(epilog="Example: nlm audit classify --data reviews.csv --out audit.xlsx")
def audit(
    context: typer.Context,
    task: Annotated[str, typer.Argument(metavar="TASK", help="classify.")],
    data: Annotated[list[str], typer.Option(metavar="SOURCE", help="The file to audit.")],
    model: options.Start = None,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", "--output", metavar="FILE", help="A .csv, .tsv or .xlsx; by default audit.csv."
        ),
    ] = None,
    fine_tune: Annotated[
        bool, typer.Option("--fine-tune", help="Judge by five fine-tuned models, which is slower.")
    ] = False,
    overwrite: options.Overwrite = False,
    text: options.Text = None,
    label: options.Label = None,
    group: options.Group = None,
    skip_bad_rows: options.SkipBadRows = False,
    encoding: options.Encoding = None,
    delimiter: options.Delimiter = None,
    header: options.Header = None,
    quoted: options.Quoted = None,
    assignments: options.Set = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """List the rows whose labels are likely to be wrong, and copies that disagree."""
    with printing.short_errors(debug):
        from nlm_jax.api.auditing import audit_labels
        from nlm_jax.api.train import configured

        heap.tune_for_training()
        sources = {"model.name": model, "data.train": options.source_from(data)}
        config = configured(task, None, sources, options.settings_from(context))
        out = out or (None if as_json else Path("audit.csv"))
        found = audit_labels(config, fine_tune, out, overwrite)
        for row in found.suspects if as_json else found.suspects[:SHOWN]:
            texts = excerpts([row[name] for name in ("text", "pair") if name in row])
            words = "line {line}: {label} -> {suggested}  {score:.2f}  ".format_map(row) + texts
            printing.show(to_json(row) if as_json else words)
        copies = sum(bool(row["copies"]) for row in found.suspects)
        console.say(
            f"{len(found.suspects):,} of {found.rows:,} rows are suspect, of which {copies:,} have "
            f"a copy with another label. The judge agrees with {found.agreement:.1%} of the labels."
            + (f"\nThe suspects are in {out}, worst first." if out else "")
        )


@app.command(epilog="Example: nlm export runs/reviews --out shipped --int8")
def export(
    context: typer.Context,
    model: options.ModelArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantise the weights, to be smaller and faster.")
    ] = False,
    assignments: options.Set = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Write a classifier, regressor, tagger or embedder as ONNX, with its tokenizer and labels."""
    with printing.short_errors(debug):
        from nlm_jax.api.exporting import export_onnx

        found = export_onnx(model, out, int8, options.settings_from(context))
        printing.show(
            to_json(found)
            if as_json
            else "Wrote {path} ({megabytes:,.0f} MB), which gives {output}. On the texts that it "
            "was checked with, its {compared} differ from the model's by at most "
            "{largest_difference:.2g}.".format_map(found)
        )
