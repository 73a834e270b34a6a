"""Many runs' curves in one figure, and a scaling law through their losses."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.optimize
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator

from nlm_jax.console import inert
from nlm_jax.errors import NlmError
from nlm_jax.report.style import BLUE, COLOURS, GREY, ORANGE, tint, titled_axes

AXES = {
    "steps": "steps",
    "tokens": "tokens trained on",
    "flops": "training FLOPs",
    "time": "seconds of training",
    "parameters": "parameters",
}
MOST_IN_A_PANEL = len(COLOURS)
Points = Float[np.ndarray, " sizes"]
EXPONENTS = np.geomspace(0.005, 2, 4000)
FEWEST_SIZES = 4  # since three numbers go through any three points


class Curve(NamedTuple):
    settings: tuple[str, ...]  # that tell its group from the others; seeds share a group
    x: Float[np.ndarray, " points"]
    y: Float[np.ndarray, " points"]


def overlaid(curves: Sequence[Curve], title: str, against: str, is_loss: bool) -> Figure:
    """Draw each group in a colour. Too many groups go into panels, with the others in grey."""
    groups = defaultdict[tuple[str, ...], list[Curve]](list)
    for curve in curves:
        groups[curve.settings].append(curve)
    panels = _panels(list(groups))
    columns = min(3, len(panels)) if len(panels) != 4 else 2
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(10, 4.6 * rows), layout="constrained")
    has_seeds = len(groups) < len(curves)
    figure.suptitle(f"{title} (the mean and range over seeds)" if has_seeds else title)
    grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
    for axes, (heading, members) in zip(grid.flat, panels, strict=False):
        for other in groups.keys() - set(members):
            axes.plot(*_over_seeds(groups[other])[:2], color=tint(GREY, 0.25), lw=0.8, zorder=0)
        lines = [_draw(axes, groups[one], c) for one, c in zip(members, COLOURS, strict=False)]
        names = [", ".join(part for part in one if part not in ("", heading)) for one in members]
        _legend(axes, lines, names, is_loss, 100 // columns if columns > 1 else 50)
        axes.set(title=inert(heading), xlabel=AXES[against])
        axes.spines[["top", "right"]].set_visible(False)
    for spare in grid.flat[len(panels) :]:
        spare.set_visible(False)
    _scale(grid[0, 0], curves, against, is_loss)
    return figure


def _panels(groups: list[tuple[str, ...]]) -> list[tuple[str, list[tuple[str, ...]]]]:
    """Make a panel for each value of the setting that has fewest, and split any that is full."""
    by_value: dict[str, list[tuple[str, ...]]] = {"": groups}
    if len(groups) > MOST_IN_A_PANEL:
        each = (list(dict.fromkeys(values)) for values in zip(*groups, strict=True))
        if few := [values for values in each if 1 < len(values) <= len(groups) / 2]:
            by_value = {v: [g for g in groups if v in g] for v in min(few, key=len)}
    panels = []
    for value, members in by_value.items():
        size = math.ceil(len(members) / math.ceil(len(members) / MOST_IN_A_PANEL))
        panels += [(value, members[at : at + size]) for at in range(0, len(members), size)]
    return panels


def _over_seeds(curves: Sequence[Curve]) -> tuple[np.ndarray, ...]:
    """Return x with the mean, least and most y, as far as every seed has got."""
    x = min(curves, key=lambda curve: curve.x[-1]).x
    ys = np.array([np.interp(x, curve.x, curve.y) for curve in curves])
    return x, ys.mean(0), ys.min(0), ys.max(0)


def _draw(axes: Axes, curves: Sequence[Curve], colour: str) -> Any:
    x, mean, least, most = _over_seeds(curves)
    axes.fill_between(x, least, most, color=colour, alpha=0.2, lw=0)
    return axes.plot(x, mean, color=colour, lw=1.6, marker="." if len(x) < 25 else "")[0]


def _legend(axes: Axes, lines: list[Any], names: list[str], is_loss: bool, width: int) -> None:
    place: Any = "upper right" if is_loss else "lower right"
    legend = axes.legend(lines, ["."] * len(lines), loc=place, fontsize="small", edgecolor="none")
    # Given as a label, a name that starts with _ would be left out.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(textwrap.fill(inert(name), width))


def _scale(axes: Axes, curves: Sequence[Curve], against: str, is_loss: bool) -> None:
    ends = [curve.x[-1] for curve in curves]
    if max(ends) > 8 * min(ends):
        _logarithmic(axes)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=against != "time"))
        axes.xaxis.set_major_formatter("{x:,g}" if max(ends) < 1e5 else EngFormatter(sep=""))
    if is_loss and min(len(curve.y) for curve in curves) > 3:
        # The first steps, or one run that went astray, would squeeze the rest into a line.
        lowest = min(curve.y.min() for curve in curves)
        early = np.quantile([curve.y[len(curve.y) // 10 :].max() for curve in curves], 0.75)
        if early > lowest:
            axes.set_ylim(lowest - 0.05 * (early - lowest), early + 0.25 * (early - lowest))


def _logarithmic(axes: Axes) -> None:
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 100 * low else (1,)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter("")


class ScalingLaw(NamedTuple):
    """This is a power law with a floor, L(x) = E + A x^-alpha (Henighan et al. 2020)."""

    floor: float  # E
    coefficient: float  # A
    exponent: float  # alpha

    def __call__(self, x: Any) -> Any:
        return self.floor + self.coefficient * np.asarray(x, float) ** -self.exponent

    @classmethod
    def through(cls, x: Points, loss: Points) -> Self:
        """Fit by least squares of the relative errors, which is linear for each exponent."""

        def solved(exponent: float) -> tuple[Points, float]:
            terms = np.stack([np.ones(len(x)), (x / x[0]) ** -exponent], axis=1)
            return scipy.optimize.nnls(terms / loss[:, None], np.ones(len(x)))

        exponent = float(min(EXPONENTS, key=lambda exponent: solved(exponent)[1]))
        floor, scale = solved(exponent)[0].tolist()
        return cls(floor, scale * float(x[0]) ** exponent, exponent)


def fitted_law(losses: dict[float, float], against: str) -> dict[str, Any]:
    """Fit a law to all the sizes, and predict the largest from a law of the others."""
    if len(losses) < FEWEST_SIZES:
        raise NlmError(
            f"The finished runs have a held-out loss for {len(losses)} different numbers of "
            f"{against}.\nA scaling law needs at least {FEWEST_SIZES}."
        )
    x, loss = np.array(sorted(losses.items()), float).T
    if not (law := ScalingLaw.through(x, loss)).coefficient:
        raise NlmError(f"The loss does not fall with the {against}, so it has no scaling law.")
    smaller = ScalingLaw.through(x[:-1], loss[:-1])
    return law._asdict() | {
        "against": against,
        "sizes": x.tolist(),
        "losses": loss.tolist(),
        "without_largest": smaller._asdict() | {"predicted": float(smaller(x[-1]))},
    }


def law_in_words(fit: dict[str, Any]) -> str:
    predicted, measured = fit["without_largest"]["predicted"], fit["losses"][-1]
    return (
        "loss = {floor:.4g} + {coefficient:.4g} * {against}^-{exponent:.3g}. ".format_map(fit)
        + f"Fitted without the largest, it predicts {predicted:.4g} there. "
        + f"That run has {measured:.4g}, so the error is {predicted / measured - 1:+.1%}."
    )


def law_figure(fit: dict[str, Any]) -> Figure:
    x, losses = np.array(fit["sizes"]), np.array(fit["losses"])
    smaller = fit["without_largest"]
    error = smaller["predicted"] / losses[-1] - 1
    title = f"The smaller runs predict the largest one's loss with an error of {error:+.1%}"
    axes = titled_axes(title, AXES[fit["against"]], "held-out loss", (10, 4.6))
    reach = np.geomspace(x[0] / 1.5, x[-1] * 3)
    styles = (fit, BLUE, "-", "all the runs"), (smaller, ORANGE, "--", "all but the largest")
    for numbers, colour, style, name in styles:
        law = ScalingLaw(*(numbers[field] for field in ScalingLaw._fields))
        label = f"{law.floor:.3g} + {law.coefficient:.4g} x^−{law.exponent:.3g}, fitted to {name}"
        axes.plot(reach, law(reach), style, color=colour, label=label)
    axes.plot(x, losses, "o", color="black", label="measured")
    axes.legend(frameon=False)
    _logarithmic(axes)
    return axes.figure.figure
