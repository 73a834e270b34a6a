"""The lectures' claims, as the experiments measured them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from nlm_jax.config.run import DataConfig
from nlm_jax.data.pairs import read_pairs
from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import END, START, Box, aside, chart, grid, label, row
from nlm_jax.figures.drawing import Sheet
from nlm_jax.figures.lectures.records import recorded
from nlm_jax.figures.lectures.small_translator import translator
from nlm_jax.figures.lectures.subjects import name_of
from nlm_jax.figures.shapes import bar, legend, logarithmic, shown
from nlm_jax.report.style import legible
from nlm_jax.tasks.translate.translations import bleu_by_length as scored_by_length

STYLES = ("o-", "s--", "^-.", "D:", "v-", "P--")
Curves = Mapping[str, tuple[Sequence[Any], Sequence[float]]]


def bleu_by_length(results: Any = None, model: tuple = (), data: Any = None) -> Sheet:
    """BLEU against the source's length, with attention and without."""
    if bool(model) != (data is not None):
        raise NlmError("To score your own translators, give both --model and --data.")
    if model:
        sources, targets = zip(*read_pairs(str(data), DataConfig()).read(), strict=True)
        written = {name_of(m): [out["text"] for out in translator(m)[0](sources)] for m in model}
        groups = {name: scored_by_length(sources, own, targets) for name, own in written.items()}
        about = f"Greedy translations of {data}."
    else:
        found, about = recorded("bottleneck", results)
        groups = {name: own["test_by_length"] for name, own in found["models"].items()}
        epochs = found["settings"]["train.epochs"]
        about = f"Multi30k's test set, after epoch {epochs}, with one seed. {about}"
    curves = {
        name: ([own["words"] for own in group], [own["bleu"] for own in group])
        for name, group in groups.items()
    }
    return Sheet(
        "What a long source does to each translator",
        _lines(curves, "words in the source", "BLEU", floor=0),
        groups,
        f"The preset rnn has no attention. BLEU is lower-cased. {about}",
    )


def scores_compared(results: Any = None) -> Sheet:
    """The six score functions, each in a trained RNN."""
    found, about = recorded("scores", results)
    bleus = {name: own["bleu"] for name, own in found["scores"].items()}
    return Sheet(
        "How much the score function matters",
        _ranked(bleus, 1, "BLEU"),
        bleus,
        f"Luong's decoder on Multi30k's validation set, after epoch "
        f"{found['settings']['train.epochs']}. {about}",
    )


def complexity(results: Any = None) -> Sheet:
    """The complexity table's three columns, and the time."""
    found, about = recorded("complexity", results)
    titles = {
        "flops": "FLOPs",
        "seconds": "seconds",
        "sequential": "sequential products",
        "path": "longest path",
    }
    panels = []
    for key, title in titles.items():
        own = {name: layer[key] for name, layer in found["layers"].items()}
        curves = {
            f"{name}: {shown(fit['exponent'], 1)}": (fit["lengths"], fit["values"])
            for name, fit in own.items()
        }
        panels.append(_lines(curves, "length n", title, log="xy", size=(340, 170)))
    return Sheet(
        "Self-attention pays n² for short paths and no waiting",
        grid([panels[:2], panels[2:]], (24, 20), across=END),
        found["layers"],
        "Beside each name is the fitted power of n. The table of Vaswani et al. (2017) has a "
        "cost of n² for self-attention and n for the rest; n steps for the recurrent layer "
        f"alone; and paths of 1, n, log n (which needs dilation) and n/r. {about}",
    )


def gradients(results: Any = None) -> Sheet:
    """The size of a gradient, against distance and against depth."""
    found, about = recorded("gradients", results)
    distance = {name: (range(len(own)), own) for name, own in found["distance"].items()}
    depth, spread = (
        {name: (range(1, len(own) + 1), own) for name, own in found[key].items()}
        for key in ("depth", "spread")
    )
    gradient, block, size = "size of the gradient", "block, from the bottom", (330, 200)
    return Sheet(
        "A gradient fades with distance in an RNN, and not in a Transformer",
        row(
            _lines(distance, "tokens back", gradient, log="y", size=(260, 200)),
            _lines(depth, block, gradient, floor=0, size=size),
            _lines(spread, block, "spread of the tokens", floor=0, size=size),
            gap=16,
            align=START,
        ),
        {key: found[key] for key in ("distance", "depth", "spread")},
        "With random weights, as the median of three seeds. Without residuals the norms keep the "
        f"gradient from vanishing, but all tokens collapse into one vector. {about}",
    )


def positions_compared(results: Any = None) -> Sheet:
    """Kinds of position, on a task that needs word order."""
    found, about = recorded("word-order", results)
    tests = {"as_long": "as long as in training", "longer": "longer"}
    accuracy = {
        test: {n: own["accuracy"][test] for n, own in found["positions"].items()} for test in tests
    }
    return Sheet(
        "Who bites whom? With no positions, a Transformer can only guess",
        row(
            *(
                _ranked(accuracy[test], 100, f"accuracy, % ({name})")
                for test, name in tests.items()
            ),
            gap=30,
        ),
        accuracy,
        f"Generated sentences, each in both orders, so that guessing gives 50%. {about}",
    )


def bank(results: Any = None) -> Sheet:
    """The two senses of "bank", in word2vec, the biLM and BERT."""
    found, about = recorded("bank", results)
    panels = []
    top = max(own["between_senses"] for layers in found["models"].values() for own in layers)
    for name, layers in found["models"].items():
        numbers = [own["layer"] for own in layers]
        curves = {
            key.replace("_", " "): (numbers, [own[key] for own in layers])
            for key in ("between_senses", "within_a_sense")
        }
        panels.append(
            _lines(curves, f"layer of {name}", "cosine distance", "", 0, 1.1 * top, (220, 180))
        )
    return Sheet(
        'word2vec has one "bank", and contextual models move its senses apart',
        row(*panels, gap=10),
        found["models"],
        f"The mean distance between the word's vectors in {len(found['money'])} model-labelled "
        f"sentences about money and {len(found['river'])} about rivers. {about}",
    )


def labels_saved(results: Any = None) -> Sheet:
    """Pretrained against random weights, by the number of labelled examples."""
    found, about = recorded("labels-saved", results)
    curves: dict[str, tuple[list[int], list[float]]] = {}
    for own in found["results"]:
        examples, accuracies = curves.setdefault(f"{own['start']} weights", ([], []))
        examples.append(own["examples"])
        accuracies.append(100 * own["mean"])
    return Sheet(
        "Pre-training saves labelled data",
        _lines(curves, "labelled examples", "accuracy on SST-2 dev, %", log="x", floor=50),
        {"results": found["results"]},
        f"BERT-tiny, as the mean of {len(found['seeds'])} seeds. Guessing gives 51%. {about}",
    )


def ladder(results: Any = None) -> Sheet:
    """SST-2 with word vectors, a biLM and BERT."""
    found, about = recorded("ladder", results)
    rungs = {own["name"]: own for own in found["rungs"]}
    return Sheet(
        "From word vectors to BERT, on one task",
        _ranked(rungs, 100, "accuracy on SST-2 dev, %"),
        rungs,
        f"Each is trained on {found['examples']:,} examples. The word vectors and the biLM were "
        f"pretrained on a far smaller corpus than the other two. {about}",
    )


def _lines(
    curves: Curves,
    x: str,
    y: str,
    log: str = "",
    floor: float | None = None,
    ceiling: float | None = None,
    size: tuple[int, int] = (440, 240),
) -> Box:
    def plot(axes: Axes) -> None:
        for number, (name, (xs, ys)) in enumerate(curves.items()):
            style, every = STYLES[number % len(STYLES)], max(1, len(xs) // 8) if len(xs) > 16 else 1
            axes.plot(xs, ys, style, label=legible(name), markevery=every, clip_on=False)
        if all(isinstance(value, int) for value in xs):
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        for which in log:
            logarithmic(axes, which, xs if which == "x" else ())
        axes.set(xlabel=x, ylabel=y)
        axes.set_ylim(floor, ceiling)
        legend(axes)

    return chart(plot, *size)


def _ranked(results: Mapping[str, Mapping[str, Any]], scale: float, measure: str) -> Box:
    """A bar for each mean, with the runs behind it."""
    most = max(1, *(own["mean"] for own in results.values()))  # a share's bar is full at 100%
    number = partial(shown, digits=1)
    several = any(len(own["runs"]) > 1 for own in results.values())
    lines = [[label(""), label(measure, bold=True), label(""), aside("each seed" * several)]]
    for name, own in results.items():
        runs = aside(", ".join(map(number, scale * np.array(own["runs"]))) * several)
        mean = label(number(scale * own["mean"]))
        lines.append(
            [label(name.replace("_", " ")), bar(own["mean"] / most, length=200), mean, runs]
        )
    return grid(lines, (10, 8), across=[END, START, END, START])


FIGURES = (
    bleu_by_length,
    scores_compared,
    complexity,
    gradients,
    positions_compared,
    bank,
    labels_saved,
    ladder,
)
