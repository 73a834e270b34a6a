"""The commands. Each imports its work when it runs, so that `nlm --help` loads no JAX."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from nlm_jax import __version__, console, heap
from nlm_jax.cli import (
    checking,
    options,
    printing,
    research,
    shipping,
    startup,
    teaching,
    tokenizer,
)
from nlm_jax.errors import NlmError
from nlm_jax.tasks import task_named

app = typer.Typer(
    help="Train and run Transformer models on JAX.",
    epilog="Example: nlm demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(shipping.app)
app.add_typer(research.app)
app.add_typer(checking.app)
app.add_typer(teaching.app)
app.add_typer(tokenizer.app, name="tokenizer")


def main() -> None:
    startup.restart_in_utf8()
    startup.prepare()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # whatever the locale
    app(prog_name="nlm")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"nlm-jax {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(epilog="Example: nlm demo --out runs/demo")
def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run folder.")] = Path("runs/demo"),
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help="Another encoder, or its folder.")
    ] = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Fine-tune a small encoder on bundled, model-labelled reviews, and classify two sentences."""
    with printing.short_errors(debug):
        from nlm_jax.api import prediction
        from nlm_jax.api.demo import SENTENCES, train_demo

        heap.tune_for_training()
        trained = train_demo(out, model)
        show = printing.printer(trained._task.format_predictions, as_json)
        prediction.predict(trained, prediction.typed(SENTENCES), None, show)
        console.say(f'Try your own: nlm predict {out} "A slow start, but what an ending"')


@app.command(
    epilog="Example: nlm train classify --data reviews.csv --out runs/reviews --set optim.lr=1e-4"
)
def train(
    context: typer.Context,
    task: options.Task,
    model: options.Start = None,
    data: options.Data = None,
    eval_data: options.EvalData = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. The same one resumes.")
    ] = None,
    branch: Annotated[
        str | None,
        typer.Option("--from", metavar="RUN@STEP", help="Go on from that run's checkpoint."),
    ] = None,
    data_root: options.DataRoot = None,
    text: options.Text = None,
    label: options.Label = None,
    group: options.Group = None,
    skip_bad_rows: options.SkipBadRows = False,
    encoding: options.Encoding = None,
    delimiter: options.Delimiter = None,
    header: options.Header = None,
    quoted: options.Quoted = None,
    decimal: options.Decimal = None,
    assignments: options.Set = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Fine-tune a model, or train one from nothing but text."""
    with printing.short_errors(debug):
        from nlm_jax.api import run

        heap.tune_for_training()
        trained = run.train(
            task,
            model=model,
            data=options.source_from(data),
            eval_data=options.source_from(eval_data),
            out=out,
            settings=options.settings_from(context),
            data_root=data_root,
        )
        if not console.is_quiet():
            printing.print_metrics(trained.results or {}, as_json)


@app.command(epilog="Example: nlm data classify reviews.csv")
def data(
    context: typer.Context,
    task: Annotated[str, typer.Argument(metavar="TASK", help=f"{options.TASKS}.")],
    source: Annotated[list[str], typer.Argument(metavar="SOURCE", help=options.SOURCE)],
    text: options.Text = None,
    label: options.Label = None,
    group: options.Group = None,
    skip_bad_rows: options.SkipBadRows = False,
    encoding: options.Encoding = None,
    delimiter: options.Delimiter = None,
    header: options.Header = None,
    quoted: options.Quoted = None,
    decimal: options.Decimal = None,
    assignments: options.Set = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Show what a file reads as, and how it was read."""
    with printing.short_errors(debug):
        from nlm_jax.api.inspection import inspect

        reading, summary = inspect(
            named := task_named(task), tuple(source), options.settings_from(context)
        )
        printing.print_summary(reading.describe(), summary, named.format_label, as_json)


@app.command("eval", epilog="Example: nlm eval runs/reviews --data test.csv")
def evaluate(
    context: typer.Context,
    model: options.ModelArgument,
    data: Annotated[list[str], typer.Option(metavar="SOURCE", help=options.SOURCE)],
    labels: options.Labels = None,
    min_confidence: options.MinConfidence = None,
    precision: options.Precision = "float32",
    text: options.Text = None,
    label: options.Label = None,
    skip_bad_rows: options.SkipBadRows = False,
    encoding: options.Encoding = None,
    delimiter: options.Delimiter = None,
    header: options.Header = None,
    quoted: options.Quoted = None,
    decimal: options.Decimal = None,
    assignments: options.Set = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Score a model on a file."""
    with printing.short_errors(debug):
        from nlm_jax.api.model import load

        loaded = load(model, precision=precision, settings=options.settings_from(context))
        printing.print_metrics(loaded.evaluate(data), as_json)


@app.command(epilog='Example: nlm predict runs/reviews "This movie is great"')
def predict(
    context: typer.Context,
    model: options.ModelArgument,
    texts: options.Texts = None,
    pair: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT",
            help="A second text or a context, for all texts or for each; or each choice.",
        ),
    ] = None,
    labels: options.Labels = None,
    explain: Annotated[bool, typer.Option("--explain", help="Show which words decided.")] = False,
    min_confidence: options.MinConfidence = None,
    source: options.Input = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write .csv, .tsv, .xlsx, .jsonl, .json or .txt."),
    ] = None,
    overwrite: options.Overwrite = False,
    precision: options.Precision = "float32",
    text: options.Text = None,
    encoding: options.Encoding = None,
    delimiter: options.Delimiter = None,
    header: options.Header = None,
    quoted: options.Quoted = None,
    assignments: options.Set = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Do what the model was trained for on texts, given here or in a file."""
    with printing.short_errors(debug):
        if bool(texts) == bool(source) or (source and pair):
            raise NlmError("Give either texts, with --pair if need be, or a file with --input.")
        from nlm_jax.api import prediction
        from nlm_jax.api.model import load

        loaded = load(model, precision=precision, settings=options.settings_from(context))
        task = loaded._task.for_call(loaded._config)
        streams = prediction.can_stream(loaded) and not (as_json or output or pair)
        if streams and texts and len(texts) == 1:
            prediction.warn_of_file_names(texts)
            printing.print_stream(loaded.stream(texts[0]))
            return
        if source:
            request = prediction.to_predict_for(loaded, tuple(source))
        else:
            request = prediction.typed(texts or [], pair or [], task)
        file = prediction.Output(output, overwrite) if output else None
        show = printing.printer(
            task.format_predictions, as_json, output, loaded._config.decode.explain
        )
        prediction.predict(loaded, request, file, show)
        if output:
            console.say(f"Wrote {request.rows:,} prediction(s) to {output}")


@app.command(epilog='Example: nlm embed sentence-transformers/all-MiniLM-L6-v2 "A text" --json')
def embed(
    context: typer.Context,
    model: options.ModelArgument,
    texts: options.Texts = None,
    source: options.Input = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write .npy, .jsonl or .json.")
    ] = None,
    overwrite: options.Overwrite = False,
    precision: options.Precision = "float32",
    text: options.Text = None,
    encoding: options.Encoding = None,
    delimiter: options.Delimiter = None,
    header: options.Header = None,
    quoted: options.Quoted = None,
    assignments: options.Set = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Turn texts, given here or in a file, into vectors."""
    with printing.short_errors(debug):
        if bool(texts) == bool(source):
            raise NlmError("Give either texts, or a file with --input.")
        from nlm_jax.api import prediction
        from nlm_jax.api.model import load

        loaded = load(model, precision=precision, settings=options.settings_from(context))
        request = (
            prediction.to_embed(loaded, tuple(source)) if source else prediction.typed(texts or [])
        )
        file = prediction.Output(output, overwrite) if output else None
        show = printing.printer(prediction.format_vectors, as_json, output)
        prediction.embed(loaded, request, file, show)
        if output:
            console.say(f"Wrote the vectors of {request.rows:,} text(s) to {output}")
