"""Sweeps with variants, and the curves and scaling law of run folders that are made up."""

import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest

from nlm_jax import NlmError
from nlm_jax.api import comparison
from nlm_jax.config.experiment_files import read_sweep
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import apply, as_tables, automatic_settings
from nlm_jax.report.curves import ScalingLaw
from tests import helpers


def test_a_variants_settings_go_together_and_with_every_point_of_the_grid(tmp_path):
    (file := tmp_path / "sweep.toml").write_text(
        "task = 'lm'\n[sweep]\ntrain.seed = [0, 1]\n"
        "[[sweep.variants]]\nmodel.width = 8\ndata.weights = [1, 2]\n"
        "[[sweep.variants]]\nmodel.width = 16\noptim.lr = [0.1, 0.2]\n"
    )
    variants = [{"model.width": 8, "data.weights": (1, 2)}]
    variants += [{"model.width": 16, "optim.lr": lr} for lr in (0.1, 0.2)]
    assert read_sweep(file)[1] == [v | {"train.seed": s} for v in variants for s in (0, 1)]
    file.write_text(file.read_text() + "train.seed = 3\n")
    with pytest.raises(NlmError, match="in a variant and the grid"):
        read_sweep(file)


def write_run(folder, settings, parameters, loss):
    folder.mkdir(parents=True)
    config = apply(RunConfig("lm"), settings | {"train.metric": "loss"})
    stored = as_tables(config) | {"format_version": 2, "automatic": automatic_settings(config)}
    steps = range(10, 101, 10)
    files = {
        "config.json": [stored],
        "results.json": [{"loss": loss, "parameters": parameters, "best_step": 100}],
        "metrics.jsonl": [
            {"step": s, "loss": loss + 9 / s, "eval_loss": loss + 8 / s} for s in steps
        ],
        "costs.jsonl": [
            {"step": s, "tokens": 50 * s, "flops": parameters * s, "seconds": s / 4} for s in steps
        ],
    }
    for name, lines in files.items():
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.fixture
def sweep(tmp_path):
    """The best rate's mean over its seeds lies on the law 1.5 + 40 N^-0.3."""
    for width, lr, seed in itertools.product([8, 16, 32, 64, 128], [0.1, 0.2, 0.4, 0.8], [0, 1]):
        settings = {
            "model.width": width,
            "model.heads": width // 8,
            "optim.lr": lr,
            "train.seed": seed,
        }
        loss = 1.5 + 40 * (12 * width**2) ** -0.3 + abs(lr - 0.2) + 0.1 * (seed - 0.5)
        write_run(tmp_path / f"sweep/w={width},{lr},{seed}", settings, 12 * width**2, loss)
    return tmp_path / "sweep"


@pytest.mark.parametrize(("size", "coefficient"), [("parameters", 40), ("flops", 40 * 100**0.3)])
def test_a_scaling_law_is_recovered_from_the_best_runs_of_each_size(sweep, size, coefficient):
    law = comparison.compare([sweep], None, fit=size).scaling_law
    found = [law[name] for name in ScalingLaw._fields]
    assert found == pytest.approx([1.5, coefficient, 0.3], rel=0.01)
    assert law["without_largest"]["predicted"] == pytest.approx(law["losses"][-1], rel=1e-3)
    with pytest.raises(NlmError, match="at least 4"):
        comparison.compare([sweep], None, fit="tokens")


@pytest.mark.parametrize(
    ("axis", "last"), [("steps", 100), ("tokens", 5000), ("flops", 76_800), ("time", 25)]
)
def test_forty_runs_are_drawn_with_a_colour_of_its_own_for_each_named_curve(sweep, axis, last):
    runs = comparison._opened([sweep])
    groups = comparison._groups(runs, ["model.width", "model.heads", "optim.lr"])
    figure = comparison._figures(runs, groups, ["loss"], axis)[0]
    helpers.assert_legible(SimpleNamespace(figure=figure, name=axis))
    assert [axes.get_title() for axes in figure.axes] == [f"lr={lr}" for lr in (0.1, 0.2, 0.4, 0.8)]
    legend = figure.axes[1].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == [f"width={8 << n}" for n in range(5)]
    assert len({line.get_color() for line in legend.get_lines()}) == 5
    smallest = figure.axes[1].lines[-5].get_xydata()[-1]
    np.testing.assert_allclose(smallest, [last, 1.5 + 40 * 768**-0.3 + 0.08])


def test_the_command_prints_a_line_for_each_run_and_the_law(sweep, tmp_path):
    lines = helpers.nlm(
        "compare", sweep, "--fit", "parameters", "--out", tmp_path / "law.png"
    ).stdout
    assert len(lines.splitlines()) == 43 and "parameters^-0.3" in lines
    assert (tmp_path / "law.png").read_bytes().startswith(b"\x89PNG")
    next(sweep.glob("*/costs.jsonl")).unlink()
    refused = helpers.nlm("compare", sweep, "--x", "time", "--out", tmp_path / "page.html")
    assert "has no record of its time" in refused.stderr


def test_losses_under_different_weights_are_compared_by_source(tmp_path):
    for weight in (1, 2):
        write_run(run := tmp_path / str(weight), {"data.weights": [weight, 1]}, 10, 2.0)
        helpers.edit_json(run / "results.json", **{"loss/book": 3.0})
    assert comparison.compare(list(tmp_path.iterdir()), None).metrics == ["loss/book"]
