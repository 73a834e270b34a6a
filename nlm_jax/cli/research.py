"""The commands for planning experiments, running many, and comparing them."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from nlm_jax import console, heap
from nlm_jax.cli import options, printing
from nlm_jax.errors import LESS_MEMORY
from nlm_jax.files import to_json, write_text
from nlm_jax.outputs.replacing import output_file

app = typer.Typer()
MOST_COLUMNS = 3  # of runs, in a terminal


@app.command(
    epilog="Example: nlm plan lm --model llama-3.3-70b --devices 64xh100 --set mesh.fsdp=64"
)
def plan(
    context: typer.Context,
    task: options.Task,
    model: options.Start = None,
    data: options.Data = None,
    eval_data: options.EvalData = None,
    devices: Annotated[
        str | None, typer.Option(metavar="NxKIND", help="Plan for others, such as 64xh100.")
    ] = None,
    compiles: Annotated[
        bool, typer.Option("--compile", help="Compile the step, and report XLA's own figures.")
    ] = False,
    hlo: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Compile, and write the HLO of the gradients and update."
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="As in train; not used.")] = None,
    data_root: options.DataRoot = None,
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
    """Show a run's settings, sharding, memory and FLOPs, without allocating its model."""
    with printing.short_errors(debug):
        if devices:  # The CUDA plug-in would otherwise look for a GPU, and fail to load.
            os.environ["JAX_PLATFORMS"] = "cpu"
        from nlm_jax.api.train import configured
        from nlm_jax.planning import plan as planning

        sources = {"model.name": model, "data.train": options.source_from(data)}
        sources["data.eval"] = options.source_from(eval_data)
        config = configured(task, data_root, sources, options.settings_from(context))
        inputs = [*(data or ()), *(eval_data or ())]
        files = [hlo, hlo.parent / f"{hlo.stem}.update{hlo.suffix}"] if hlo else []
        with ExitStack() as outputs:
            for file in files:
                outputs.enter_context(output_file(file, [file.suffix.lower()], overwrite, inputs))
            planned = planning.plan(config, devices)
            summary = planned.summary()
            if compiles or hlo:
                with console.spinner("Compiling the training step"):
                    summary["compiled"], *programs = planned.compiled()
                for file, program in zip(files, programs, strict=False):
                    write_text(file, program)
        print(to_json(summary) if as_json else _plan_in_words(summary))


@app.command(epilog="Example: nlm sweep rates.toml --out runs/rates")
def sweep(
    context: typer.Context,
    experiment: Annotated[Path, typer.Argument(metavar="FILE.toml", help="With a sweep table.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the runs go. The same one resumes.")
    ] = None,
    data_root: options.DataRoot = None,
    assignments: options.Set = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Train with each combination of some settings' values, and give means over the seeds."""
    with printing.short_errors(debug):
        from nlm_jax.api import sweeping

        heap.tune_for_training()
        rows = sweeping.sweep(experiment, out, options.settings_from(context), data_root)
        shown = [
            {key: list(v) if isinstance(v, tuple) else v for key, v in row["settings"].items()}
            | {"runs": f"{row['runs']}" + f" ({row['diverged']} diverged)" * bool(row["diverged"])}
            | {name: _mean_and_deviation(**figures) for name, figures in row["metrics"].items()}
            for row in rows
        ]
        if not console.is_quiet():
            print("\n".join(map(to_json, rows)) if as_json else _table(shown))


@app.command(epilog="Example: nlm compare runs/a runs/b --x tokens --out compare.html")
def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="Run folders, or a sweep's.")],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="A page of curves; or one as .png, .svg or .pdf.")
    ] = Path("compare.html"),
    against: Annotated[
        str, typer.Option("--x", metavar="AXIS", help="steps, tokens, flops or time.")
    ] = "steps",
    fit: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="A scaling law in parameters, tokens or flops."),
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Show how runs differ in their settings and results, and draw their curves together."""
    with printing.short_errors(debug):
        from nlm_jax.api import comparison
        from nlm_jax.report.scaling_law import in_words

        rows, chosen, metrics, law = comparison.compare(runs, out, overwrite, against, fit)
        if as_json:
            print("\n".join(map(to_json, rows + [{"scaling_law": law}] * bool(law))))
        else:
            print(
                _table(
                    _side_by_side(rows)
                    if len(rows) <= MOST_COLUMNS
                    else _one_a_line(rows, chosen, metrics)
                )
            )
            print(f"\n{in_words(law)}\n" if law else "", end="")
        console.say(f"The curves are in {out}")


def _side_by_side(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    columns = {row["run"]: row["settings"] | row["results"] for row in rows}
    names = dict.fromkeys(name for column in columns.values() for name in column)
    return [{"": name} | {run: c.get(name, "") for run, c in columns.items()} for name in names]


def _one_a_line(
    rows: list[dict[str, Any]], keys: list[str], metrics: list[str]
) -> list[dict[str, Any]]:
    """A sweep's folders are named by their settings, which are then not said twice."""
    return [
        ({} if all("=" in each["run"] for each in rows) else {"run": row["run"]})
        | {key: row["settings"][key] for key in keys}
        | {name: row["results"].get(name, "") for name in (*metrics, "steps")}
        for row in rows
    ]


@app.command(epilog="Example: nlm models --json")
def models(as_json: options.Json = False, debug: options.Debug = False) -> None:
    """List the architectures that load and the presets, with the tasks that each trains for."""
    with printing.short_errors(debug):
        from nlm_jax.api.zoo import zoo

        if as_json:
            print("\n".join(map(to_json, zoo())))
            return
        for kind, heading in ("architecture", "model_type"), ("preset", "preset"):
            rows = (row | {"tasks": " ".join(row["tasks"])} for row in zoo() if row["kind"] == kind)
            shown = [{heading: row.pop("name")} | row for row in rows if row.pop("kind")]
            print(_table(shown), end="\n\n")
        print("Any published or trained model also gives vectors, with nlm embed.")


def _mean_and_deviation(mean: float, deviation: float | None) -> str:
    return f"{mean:.4g}" + ("" if deviation is None else f" ± {deviation:.2g}")


def _table(rows: list[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [[*map(_cell, names)], *([_cell(row.get(name, "")) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, tuple):
        return " x ".join("-" if item is None else str(item) for item in value)
    if isinstance(value, float):
        return f"{value:.0f}" if 1e3 <= value < 1e9 else f"{value:.4g}"
    return "auto" if value is None else console.inert(str(value))


def _plan_in_words(plan: dict[str, Any]) -> str:
    devices, needed = plan["devices"], plan["memory_per_device"]
    settings = [
        f"  {key} = {value}" for key, value in plan["config"].items() if value not in (None, ())
    ]
    arrays = [
        {
            "parameter": name,
            "shape": a["shape"],
            "split over": a["split_over"],
            "on a device": a["shard"],
        }
        | {"whole, since it does not divide by": " or ".join(a["does_not_divide"])}
        for name, a in plan["sharding"].items()
    ]
    if not any(a["does_not_divide"] for a in plan["sharding"].values()):
        arrays = [dict(list(row.items())[:-1]) for row in arrays]
    mesh = ", ".join(f"{axis} {size}" for axis, size in plan["mesh"].items())
    lines = ["Settings:", *settings, "", _table(arrays), ""]
    lines += [f"Devices: {devices['count']} x {devices['kind']}, with a mesh of {mesh}"]
    lines += [
        plan["attention"],
        f"Parameters: {plan['parameters']:,}",
        f"FLOPs a step: {plan['flops_per_step']:.3g}",
    ]
    how = "estimated"
    if compiled := plan.get("compiled"):
        needed, how = compiled["memory_per_device"], "by XLA"
        lines += [f"Fused attention in the program: {compiled['attention_kernel'] or 'none'}"]
        for program, field in ("gradients", "collectives"), ("update", "update_collectives"):
            lines += [f"Collectives for the {program}, with what each device hands to them:"]
            lines += [
                f"  {kind:<18} {each['calls']:6,} calls {each['bytes'] / 1e6:12,.2f} MB"
                for kind, each in compiled[field].items()
            ] or ["  none"]
    lines += [f"Memory on each device, {how}:"]
    lines += [f"  {name:<12} {size / 1e9:10,.3f} GB" for name, size in needed.items()]
    if limit := devices["memory"]:
        fits = needed["total"] <= limit
        lines += [f"That {'fits' if fits else 'does not fit'} in JAX's {limit / 1e9:.0f} GB."]
        lines += [] if fits else [LESS_MEMORY]
    return "\n".join(lines)
