"""The commands for checking a machine, and for planning, running and comparing experiments."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from nlm_jax import console, heap
from nlm_jax.cli import classifiers, options, printing
from nlm_jax.cli.options import argument, option
from nlm_jax.cli.printing import table
from nlm_jax.config.settings import Settings
from nlm_jax.errors import LESS_MEMORY, NlmError, TrainingError
from nlm_jax.files import to_json, write_text
from nlm_jax.outputs.replacing import output_file

app = typer.Typer()
PAGE = Path("compare.html")
MOST_COLUMNS = 3  # of runs, in a terminal
CHECK_ROW = "{result:<7} {check:<23} {case:<48} {error:>8} {limit:>6}"


@options.command(
    app,
    "nlm plan lm --model llama-3.3-70b --devices 64xh100 --set mesh.fsdp=64",
    options.FOR_SCORING,
)
def plan(
    task: options.Task,
    model: options.Start = None,
    data: options.Data = None,
    eval_data: options.EvalData = None,
    devices: Annotated[str | None, option("NxKIND", "Plan for others, such as 64xh100.")] = None,
    compiles: Annotated[
        bool, typer.Option("--compile", help="Compile the step, and report XLA's own figures.")
    ] = False,
    hlo: Annotated[
        Path | None, option("FILE", "Compile, and write the HLO of the gradients and update.")
    ] = None,
    overwrite: options.Overwrite = False,
    out: Annotated[Path | None, option("DIR", "As in train; not used.")] = None,
    data_root: options.DataRoot = None,
    *,
    settings: Settings,
    as_json: options.Json = False,
) -> None:
    """Show a run's settings, sharding, memory and FLOPs, without allocating its model."""
    if devices:  # The CUDA plug-in would otherwise look for a GPU, and fail to load.
        os.environ["JAX_PLATFORMS"] = "cpu"
    from nlm_jax.api import train as training

    sources = {"model.name": model, "data.train": options.source_from(data)}
    sources["data.eval"] = options.source_from(eval_data)
    config = training.configured(task, data_root, sources, settings)
    inputs = [*(data or ()), *(eval_data or ())]
    files = [hlo, hlo.parent / f"{hlo.stem}.update{hlo.suffix}"] if hlo else []
    with ExitStack() as outputs:
        for file in files:
            outputs.enter_context(output_file(file, [file.suffix.lower()], overwrite, inputs))
        planned = training.plan(config, devices)
        summary = planned.summary()
        if compiles or hlo:
            with console.spinner("Compiling the training step"):
                summary["compiled"], *programs = planned.compiled()
            for file, program in zip(files, programs, strict=False):
                write_text(file, program)
    print(to_json(summary) if as_json else _plan_in_words(summary))


@options.command(app, "nlm sweep rates.toml --out runs/rates")
def sweep(
    experiment: Annotated[Path, argument("FILE.toml", "With a sweep table.")],
    out: Annotated[Path | None, option("DIR", "Where the runs go. The same one resumes.")] = None,
    data_root: options.DataRoot = None,
    *,
    settings: Settings,
    as_json: options.Json = False,
) -> None:
    """Train with each combination of some settings' values, and give means over the seeds."""
    from nlm_jax.api import sweeping

    heap.tune_for_training()
    rows = sweeping.sweep(experiment, out, settings, data_root)
    if not console.is_quiet():
        print("\n".join(map(to_json, rows)) if as_json else table([*map(_sweep_row, rows)]))


def _sweep_row(row: dict[str, Any]) -> dict[str, Any]:
    shown: dict[str, Any] = {
        key: list(v) if isinstance(v, tuple) else v for key, v in row["settings"].items()
    }
    shown |= _basis(row)
    shown["runs"] = str(row["runs"])
    if row["diverged"]:
        shown["runs"] += f" ({row['diverged']} diverged)"
    for name, score in row["metrics"].items():
        shown[name] = f"{score['mean']:.4g}"
        if score["deviation"] is not None:
            shown[name] += f" ± {score['deviation']:.2g}"
    return shown


@options.command(app, "nlm compare runs/a runs/b --data test.csv", options.FOR_SCORING)
def compare(
    runs: Annotated[list[Path], argument("RUN", "Run folders, or a sweep's; or two models.")],
    data: Annotated[
        list[str] | None, option("SOURCE", "Score two classifiers on these labelled rows.")
    ] = None,
    out: Annotated[
        Path | None,
        option(
            "FILE",
            "The curves: compare.html by default, or .png, .svg or .pdf. With --data, a sheet of "
            "the rows that changed.",
        ),
    ] = None,
    against: Annotated[str, option("AXIS", "steps, tokens, flops or time.", "--x")] = "steps",
    fit: Annotated[
        str | None, option("SIZE", "A scaling law in parameters, tokens or flops.")
    ] = None,
    overwrite: options.Overwrite = False,
    *,
    settings: Settings,
    as_json: options.Json = False,
) -> None:
    """Show how runs differ and draw their curves, or score two classifiers on the same rows."""
    if data:
        if len(runs) != 2 or fit:
            raise NlmError("--data compares two models.\nGive the old and the new, and no --fit.")
        classifiers.compare_on_rows(runs, data, out, overwrite, settings, as_json)
        return
    if settings:
        raise NlmError(f"{min(settings)} says how to read a file.\nGive --data, or leave it out.")
    from nlm_jax.api import comparison
    from nlm_jax.report.curves import law_in_words

    out = out or PAGE
    rows, chosen, metrics, law = comparison.compare(runs, out, overwrite, against, fit)
    if as_json:
        print("\n".join(map(to_json, rows)))
    elif len(rows) <= MOST_COLUMNS:
        print(table(_side_by_side(rows, metrics)))
    else:
        print(table(_one_a_line(rows, chosen, metrics)))
    if law:
        print(to_json({"scaling_law": law}) if as_json else f"\n{law_in_words(law)}")
    console.say(f"The curves are in {out}")


def _basis(row: dict[str, Any]) -> dict[str, str]:
    return {"scored on": row["scored_on"]} if "scored_on" in row else {}


def _side_by_side(rows: list[dict[str, Any]], metrics: list[str]) -> list[dict[str, Any]]:
    def results(found: dict[str, Any]) -> dict[str, Any]:
        return {name: found[name] for name in (*metrics, *found) if name in found}

    columns = {row["run"]: row["settings"] | _basis(row) | results(row["results"]) for row in rows}
    names = dict.fromkeys(name for column in columns.values() for name in column)
    return [{"": name} | {run: c.get(name, "") for run, c in columns.items()} for name in names]


def _one_a_line(
    rows: list[dict[str, Any]], keys: list[str], metrics: list[str]
) -> list[dict[str, Any]]:
    """Return a row for each run, without its name if that only repeats a sweep's settings."""
    return [
        ({} if all("=" in each["run"] for each in rows) else {"run": row["run"]})
        | {key: row["settings"][key] for key in keys}
        | _basis(row)
        | {name: row["results"].get(name, "") for name in (*metrics, "steps")}
        for row in rows
    ]


@options.command(app, "nlm models --json")
def models(as_json: options.Json = False) -> None:
    """List the architectures that load and the presets, with the tasks that each trains for."""
    from nlm_jax.api.zoo import zoo

    if as_json:
        print("\n".join(map(to_json, zoo())))
        return
    for kind, heading in ("architecture", "model_type"), ("preset", "preset"):
        rows = (row | {"tasks": " ".join(row["tasks"])} for row in zoo() if row["kind"] == kind)
        shown = [{heading: row.pop("name")} | row for row in rows if row.pop("kind")]
        print(table(shown), end="\n\n")
    print("Any published or trained model also gives vectors, with nlm embed.")


@options.command(app, "nlm check --json")
def check(as_json: options.Json = False) -> None:
    """Check this machine's kernels, training step, resume and decoding against the plain ones."""
    if (platforms := os.environ.get("JAX_PLATFORMS")) and "cpu" not in platforms:
        os.environ["JAX_PLATFORMS"] += ",cpu"  # The references are computed there.
    import jax

    from nlm_jax.checks import run_checks
    from nlm_jax.runtime.hardware import present_devices

    devices = present_devices()
    console.say(f"Checking {devices.count} x {devices.kind}, with JAX {jax.__version__}.")
    if devices.platform == "cpu":
        console.say("JAX sees no GPU or TPU, so no fused kernel is checked.")
    if not as_json:
        headings = ("result", "check", "case", "error", "limit")
        printing.show(CHECK_ROW.format_map({name: name for name in headings}))
    passed = []
    for result in run_checks():
        printing.show(to_json(result) if as_json else _check_in_words(result))
        passed.append(result["passed"])
    if failed := passed.count(False):
        raise TrainingError(f"{failed} of {len(passed)} checks failed.")
    console.say(f"All {len(passed)} checks passed.")


def _check_in_words(result: dict[str, Any]) -> str:
    shown = {
        "result": "ok" if result["passed"] else "FAILED",
        "error": "" if result["error"] is None else f"{result['error']:.1e}",
    }
    row = CHECK_ROW.format_map(result | shown)
    return f"{row}\n        {result['problem']}" if result["problem"] else row


def _plan_in_words(plan: dict[str, Any]) -> str:
    devices = plan["devices"]
    settings = [
        f"  {key} = {value}" for key, value in plan["config"].items() if value not in (None, ())
    ]
    has_whole_arrays = any(array["does_not_divide"] for array in plan["sharding"].values())
    arrays = []
    for name, array in plan["sharding"].items():
        row = {"parameter": name, "shape": array["shape"], "split over": array["split_over"]}
        row["on a device"] = array["shard"]
        if has_whole_arrays:
            row["whole, since it does not divide by"] = " or ".join(array["does_not_divide"])
        arrays.append(row)
    mesh = ", ".join(f"{axis} {size}" for axis, size in plan["mesh"].items())
    lines = ["Settings:", *settings, "", table(arrays), ""]
    lines += [
        f"Devices: {devices['count']} x {devices['kind']}, with a mesh of {mesh}",
        plan["attention"],
        f"Parameters: {plan['parameters']:,}",
        f"FLOPs a step: {plan['flops_per_step']:.3g}",
    ]
    if compiled := plan.get("compiled"):
        lines += [f"Fused attention in the program: {compiled['attention_kernel'] or 'none'}"]
        for program, field in ("gradients", "collectives"), ("update", "update_collectives"):
            lines += [f"Collectives for the {program}, with what each device hands to them:"]
            lines += [
                f"  {kind:<18} {each['calls']:6,} calls {each['bytes'] / 1e6:12,.2f} MB"
                for kind, each in compiled[field].items()
            ] or ["  none"]
    needed = (compiled or plan)["memory_per_device"]
    lines += [f"Memory on each device, {'by XLA' if compiled else 'estimated'}:"]
    lines += [f"  {name:<12} {size / 1e9:10,.3f} GB" for name, size in needed.items()]
    if limit := devices["memory"]:
        fits = needed["total"] <= limit
        lines += [f"That {'fits' if fits else 'does not fit'} in JAX's {limit / 1e9:.0f} GB."]
        if not fits:
            lines.append(LESS_MEMORY)
    return "\n".join(lines)
