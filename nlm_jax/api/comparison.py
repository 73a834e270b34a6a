"""`nlm compare`: how some runs differ, and how they went."""

import os
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nlm_jax import console
from nlm_jax.config.settings import CODE, KEYS, flatten
from nlm_jax.errors import NlmError, suggestion
from nlm_jax.evaluation.metrics import BITS
from nlm_jax.files import atomically, read_json, user_path, write_text
from nlm_jax.outputs.replacing import output_file
from nlm_jax.report import curves
from nlm_jax.report.layers import layers_figure
from nlm_jax.report.pages import render
from nlm_jax.report.style import literal, svg
from nlm_jax.training.run_folder import RunFolder

COSTS = {"steps": "step", "tokens": "tokens", "flops": "flops", "time": "seconds"}
SIZES = ("parameters", "tokens", "flops")
SEED = "train.seed"


class Run(NamedTuple):
    name: str
    folder: RunFolder
    config: dict[str, Any]
    results: dict[str, float]


class Comparison(NamedTuple):
    rows: list[dict[str, Any]]  # for each run: the `settings` that not all share, and its `results`
    chosen: list[str]  # those settings that were stated, and not worked out from others
    metrics: list[str]
    scaling_law: dict[str, Any] | None


def compare(
    paths: Sequence[Path],
    out: Path | None,
    overwrite: bool = False,
    against: str = "steps",
    fit: str | None = None,
) -> Comparison:
    """Compare runs, finished or not. With `fit`, also fit a scaling law in that size."""
    for flag, value, known in ("--x", against, COSTS), ("--fit", fit or SIZES[0], SIZES):
        if value not in known:
            raise NlmError(f"{flag} is {value}. {suggestion(value, known)}")
    runs = _opened(paths)
    # A key that an earlier release lacked has no value, which is no difference.
    differing = [
        key
        for key in ("task", *CODE, *KEYS)
        if len({repr(run.config[key]) for run in runs if key in run.config}) > 1
    ]
    chosen = [k for k in differing if any(k not in run.config["automatic"] for run in runs)]
    rows = [
        {"run": name, "settings": {key: config.get(key) for key in differing}, "results": results}
        for name, _, config, results in runs
    ]
    mark_unlike_rows(rows, [run.config for run in runs])
    metrics = list(dict.fromkeys(["loss", *(str(run.config["train.metric"]) for run in runs)]))
    if warn_of_unlike_losses("data.weights" in differing, [r.config["data.eval"] for r in runs]):
        names = dict.fromkeys(name for run in runs for name in run.results)
        metrics = [name for name in names if name.startswith("loss/")]
    metrics = with_bits_per_byte(metrics, [run.results for run in runs])
    groups = _groups(runs, [key for key in chosen if key != SEED])
    law = curves.fitted_law(_best_losses(runs, groups, fit), fit) if fit else None
    if out:
        figures = [curves.law_figure(law)] if law else []
        figures += _figures(runs, groups, metrics, against)
        watched = ((run.name, run.folder.layers.lines()) for run in runs)
        figures += [layers_figure(log, console.inert(name)) for name, log in watched if log]
        with output_file(out, [".html", ".png", ".svg", ".pdf"], overwrite):
            if out.suffix.lower() == ".html":
                finding = curves.law_in_words(law) if law else None
                page = render("comparison", rows=rows, figures=map(svg, figures), finding=finding)
                write_text(out, page)
            elif figures:
                with atomically(out) as draft:
                    literal(figures[0]).savefig(draft, format=out.suffix[1:], dpi=110)
            else:
                raise NlmError("No run has logged a step, so there is nothing to draw yet.")
    return Comparison(rows, chosen, metrics, law)


def mark_unlike_rows(rows: Sequence[dict[str, Any]], configs: Sequence[dict[str, Any]]) -> None:
    """If runs were scored on different rows, say so, and name each run's as `scored_on`."""
    sets = [_scored_rows(config) for config in configs]
    numbers = {identity: n for n, identity in enumerate(dict.fromkeys(i for i, _ in sets), 1)}
    if len(numbers) < 2:
        return
    for row, (identity, name) in zip(rows, sets, strict=True):
        row["scored_on"] = f"set {numbers[identity]}: {name}"
    console.warn(
        "These runs were scored on different rows, so only scores of the same set can be compared. "
        "To score two classifiers on one file, give nlm compare --data."
    )


def _scored_rows(config: dict[str, Any]) -> tuple[str, str]:
    """Return what decides the rows of a stored run's scores, and a name for those rows."""

    def name(source: Any) -> str:
        return ", ".join(Path(s).name for s in ([source] if isinstance(source, str) else source))

    if config.get("data.eval"):
        return repr(config.get("fingerprints.data.eval")), name(config["data.eval"])
    if not config.get("data.train"):  # `fit` does not know what its `evaluate` reads.
        return "", "its own rows"
    folds = 0 if config.get("data.eval_share") else config.get("train.folds")
    if not (folds or config.get("data.eval_share")):
        return "none", "no rows"
    split = config.get("data.eval_share"), folds or 0, config.get("train.recipe") == "adaptive"
    identity = config.get("fingerprints.data.train"), split, config["format_version"] > 2
    part = f"{folds} fold(s)" if folds else "a part"
    return repr(identity), f"{part} of {name(config['data.train'])}"


def warn_of_unlike_losses(weights_differ: bool, evaluation_data: Sequence[Any]) -> bool:
    """Warn if the runs' overall losses cannot be compared, and return whether that is so."""
    if are_unlike := weights_differ and not all(evaluation_data):
        console.warn(
            "Each run's overall loss is weighted by its own data.weights, so those cannot be "
            "compared. Go by each source's loss, or give all the runs one data.eval."
        )
    return are_unlike


def with_bits_per_byte(metrics: list[str], results: Sequence[Mapping[str, Any]]) -> list[str]:
    """Add that measure for language models, and put it first if their tokens differ."""
    # The ratio of the two is set by the bytes in a token alone.
    ratios = [found["loss"] / found[BITS] for found in results if found.get(BITS)]
    if "loss" not in metrics or not ratios:
        return metrics
    others = [name for name in metrics if name != BITS]
    if np.allclose(ratios, ratios[0]):
        return [*others, BITS]
    console.warn(
        "These runs were scored on different tokens, so their losses and perplexities cannot be "
        f"compared. Go by {BITS}."
    )
    return [BITS, *others]


def _opened(paths: Sequence[Path]) -> list[Run]:
    given = [user_path(path) for path in paths]
    folders = [path for path in given if not path.is_file()] or given  # A glob finds sweep.json.
    opened = [RunFolder(run).fetched(with_model=False) for run in _with_sweeps_opened(folders)]
    places = [Path(folder.name).resolve() for folder in opened]
    common = os.path.commonpath([place.parent for place in places])
    runs = []
    for folder, place in zip(opened, places, strict=True):
        if (stored := folder.stored_config()) is None:
            raise NlmError(f"{folder.name} is not a run folder.\nGive the --out of nlm train.")
        name = str(place.relative_to(common))
        results = {}
        if folder.results.exists():
            found = read_json(folder.results)
            results = {key: value for key, value in found.items() if isinstance(value, int | float)}
        else:
            step = max((line["step"] for line in folder.metrics.lines()), default=0)
            console.warn(f"{name} is unfinished, with no results yet. It logged step {step:,}.")
        runs.append(Run(name, folder, dict.fromkeys(CODE, "none") | flatten(stored), results))
    return runs


def _with_sweeps_opened(folders: Sequence[Path]) -> list[Path]:
    def runs_in(folder: Path) -> list[Path]:
        is_run = (folder / "config.json").exists()
        return [] if is_run else sorted(log.parent for log in folder.glob("*/metrics.jsonl"))

    return list(dict.fromkeys(run for folder in folders for run in runs_in(folder) or [folder]))


def _groups(runs: Sequence[Run], keys: Sequence[str]) -> list[tuple[str, ...]]:
    """Name each run's curve by as few settings as tell it from all but its other seeds."""
    names = [key.rpartition(".")[2] for key in keys]
    labels: list[tuple[str, ...]] = [()] * len(runs)
    for key, name in zip(keys, names, strict=True):
        shown = key if name == "name" or names.count(name) > 1 else name
        longer = [
            (*label, f"{shown}={_short(r.config.get(key))}")
            for label, r in zip(labels, runs, strict=True)
        ]
        labels = longer if len(set(longer)) > len(set(labels)) else labels
    # Two runs with one seed differ in something else, such as their code or their data's contents.
    seeded = {(label, run.config[SEED]) for label, run in zip(labels, runs, strict=True)}
    is_few = len({*labels}) == len(runs) <= curves.MOST_IN_A_PANEL
    has_own_names = is_few and not all("=" in run.name for run in runs)
    if keys and len(seeded) == len(runs) and not has_own_names:
        return labels
    return [(run.name,) for run in runs]


def _short(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_short, value))}]"
    return "auto" if value is None else "/".join(str(value).split("/")[-2:])


def _figures(
    runs: Sequence[Run], groups: Sequence[tuple[str, ...]], metrics: Sequence[str], against: str
) -> list[Any]:
    logs = [run.folder.metrics.lines() for run in runs]
    logged = (key for log in logs for line in log for key in line)
    of_sources = (key for key in logged if key.startswith("eval_loss/"))
    # Perplexity is the loss again, on another scale.
    keys = [f"eval_{name}" for name in metrics if name != "perplexity"]
    costs = [_costs(run, against) if log else None for run, log in zip(runs, logs, strict=True)]
    figures = []
    for key in dict.fromkeys([*keys, *of_sources, "loss"]):
        found = []
        for group, log, cost in zip(groups, logs, costs, strict=True):
            if points := [(line["step"], line[key]) for line in log if line.get(key) is not None]:
                steps, values = np.array(points).T
                found.append(curves.Curve(group, _at(steps, cost), values))
        found.sort(key=lambda curve: list(map(_in_order, curve.settings)))
        if found:
            scored = key.removeprefix("eval_").replace("/", " on ", 1)
            title = "Training loss" if key == "loss" else f"Evaluation {scored}"
            falls = "loss" in key or scored == BITS
            figures.append(curves.overlaid(found, console.inert(title), against, falls))
    return figures


def _in_order(setting: str) -> tuple[float, str]:
    try:
        return float(setting.partition("=")[2]), setting
    except ValueError:
        return 0, setting


def _costs(run: Run, against: str) -> np.ndarray | None:
    """Return the steps that were logged, and what had been spent by each."""
    if against == "steps":
        return None
    key = COSTS[against]
    points = [(line["step"], line[key]) for line in run.folder.costs.lines() if key in line]
    if not points:
        raise NlmError(
            f"{run.name} has no record of its {against}, since it is a run of fit or of an earlier "
            "release.\nLeave it out, or draw against steps."
        )
    return np.array([(0, 0), *points], float).T


def _at(steps: np.ndarray, costs: np.ndarray | None) -> np.ndarray:
    """Return the cost at each step, going on at the same rate after the last record."""
    if costs is None:
        return steps
    return np.interp(steps, *costs) * np.maximum(1, steps / costs[0, -1])


def _best_losses(runs: Sequence[Run], groups: Sequence[Any], size: str) -> dict[float, float]:
    """Return for each size the held-out loss of its best settings, as a mean over their seeds."""
    found = defaultdict(list)
    best = dict[float, float]()
    for run, group in zip(runs, groups, strict=True):
        if "loss" in run.results:
            found[group].append((_size(run, size), run.results["loss"]))
    for points in found.values():
        # Seeds, and batches of unequal examples, blur a size a little.
        x = float(f"{statistics.mean(x for x, _ in points):.4g}")
        loss = statistics.mean(y for _, y in points)
        best[x] = min(loss, best.get(x, loss))
    return best


def _size(run: Run, size: str) -> float:
    """Return the size of the model that was kept, whose loss is the one in the results."""
    if size != "parameters":
        return float(_at(np.array([run.results["best_step"]]), _costs(run, size))[0])
    if size not in run.results:
        raise NlmError(f"{run.name} has no count of its parameters.\nFit tokens or flops.")
    return run.results[size]
