"""The lectures' claims, as the experiments measured them.

A title states our finding. For a user's results, of which that may be false, it names the subject.
"""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from nlm_jax.config.run import DataConfig
from nlm_jax.data.layouts.pairs import read_pairs
from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import END, Box, column, grid, row
from nlm_jax.figures.charts import chart, legend, lines
from nlm_jax.figures.drawing import Sheet
from nlm_jax.figures.lectures.small_translator import translator
from nlm_jax.figures.lectures.subjects import name_of, recorded
from nlm_jax.figures.roles import PLAIN
from nlm_jax.figures.shapes import bar
from nlm_jax.figures.text import aside, label
from nlm_jax.report.style import BLUE
from nlm_jax.tasks.translate import bleu_by_length as scored_by_length

LAYERS = {"rnn": "plain RNN", "lstm": "LSTM", "transformer": "Transformer"}


def bleu_by_length(results: Any = None, model: tuple = (), data: Any = None) -> Sheet:
    """BLEU against the source's length, with attention and without."""
    if bool(model) != (data is not None):
        raise NlmError("To score your own translators, give both --model and --data.")
    if model:
        sources, targets = zip(*read_pairs(str(data), DataConfig()).read(), strict=True)
        written = {name_of(m): [out["text"] for out in translator(m)[0](sources)] for m in model}
        groups = {name: scored_by_length(sources, own, targets) for name, own in written.items()}
        about = f"The pairs are those of {data}."
    else:
        found, about = recorded("toy-bottleneck", results)
        groups = {name: own["test_by_length"] for name, own in found["models"].items()}
        about = (
            "The two RNNs differ only in attention. They translate generated sentences from "
            "English, several joined into a source, and each was trained with one seed. "
            f"{about}"
        )
    curves = {
        name: ([_span(own["words"]) for own in group], [own["bleu"] for own in group])
        for name, group in groups.items()
    }

    def plot(axes: Axes) -> None:
        lines(axes, curves, "words in the source", "BLEU")
        axes.set_ylim(0, 1.1 * max(max(own) for _, own in curves.values()) or 1)
        legend(axes)

    finding = "One vector holds a short source, but not a long one"
    return Sheet(
        "BLEU by the length of the source" if model or results else finding,
        chart(plot, 580),
        groups,
        f"BLEU is lower-cased, for greedy translations. {about}",
        origin=f"Measured on {data}"
        if model
        else "Measured with two toy RNNs, on generated sentences",
    )


def complexity(results: Any = None) -> Sheet:
    """The FLOPs of each kind of layer, on both sides of n = d."""
    found, about = recorded("complexity", results)
    kinds = "self-attention", "recurrent", "convolutional", "restricted self-attention"
    fits = {kind: found["layers"][kind]["flops"] for kind in kinds}
    lengths = fits["recurrent"]["lengths"]
    d = found["width"]

    def plot(axes: Axes) -> None:
        curves = {name: (own["lengths"], own["values"]) for name, own in fits.items()}
        lines(
            axes,
            curves,
            "length n",
            "FLOPs of one layer, without\nattention's projections",
            log_x=lengths,
            log_y=True,
        )
        axes.axvline(d, color=PLAIN, lw=1.5, ls=":")
        axes.text(d / 1.08, 0.92, f"n = d = {d}", ha="right", transform=axes.get_xaxis_transform())
        legend(axes)

    finding = "Self-attention is cheaper than an RNN only while n < d"
    return Sheet(
        "The cost of each kind of layer" if results else finding,
        chart(plot, 580),
        found["layers"],
        "The FLOPs of the matrix products are counted in the traced program. As in the table of "
        "Vaswani et al. (2017), attention is counted without its projections. The convolution is "
        f"{found['kernel']} wide, and the window {found['window']}. {about}",
        origin="Counted in the programs of real layers",
    )


def gradients(results: Any = None) -> Sheet:
    """The size of a gradient, against the distance that it travels."""
    found, about = recorded("gradients", results)
    curves = {
        LAYERS[name]: (range(len(own)), own) for name, own in reversed(found["distance"].items())
    }

    def plot(axes: Axes) -> None:
        lines(axes, curves, "tokens back from the output", "size of the gradient", log_y=True)
        legend(axes)

    finding = "Gradients fade with distance in RNNs, but not in attention"
    return Sheet(
        "The size of a gradient, by distance" if results else finding,
        chart(plot, 600),
        {"distance": found["distance"]},
        "This is the gradient of the last output with respect to each input, with random weights, "
        f"as the median of three seeds. {about}",
        origin="Measured with random weights",
    )


def residuals_compared(results: Any = None) -> Sheet:
    """Training curves at three depths, with residual connections and without."""
    found, about = recorded("residuals", results)

    def panel(name: str, is_last: bool) -> Box:
        def plot(axes: Axes) -> None:
            means = {}
            for depth, runs in found["losses"][name].items():
                blocks = "1 block" if depth == "1" else f"{depth} blocks"
                means[blocks] = found["steps"], np.mean(runs, axis=0).tolist()
            lines(axes, means, "step", "" if is_last else "training loss")
            axes.axhline(found["unigram"], color=PLAIN, lw=1.5, ls=":", label="no context")
            axes.set(title=name, ylim=None if results else (1.8, 3.8))
            if is_last:
                legend(axes)

        return chart(plot, 280, 300)

    first, second = found["losses"]
    finding = "Without residuals, a deep Transformer does not learn"
    return Sheet(
        "Training with residual connections and without" if results else finding,
        row(panel(first, False), panel(second, True)),
        {key: found[key] for key in ("steps", "unigram", "losses")},
        f"Each curve is the mean of {len(found['seeds'])} seeds, for a post-norm language model "
        "on Shakespeare's characters. The dotted line is the loss of their frequencies alone. "
        f"{about}",
        origin="Measured with small language models, on Shakespeare",
    )


def positions_compared(results: Any = None) -> Sheet:
    """Kinds of position, on a task that needs word order."""
    found, about = recorded("word-order", results)
    trained = found["lengths"].index(found["trained_length"])
    runs = {name: np.array(own)[:, trained] for name, own in found["accuracy"].items()}
    cells = [
        [
            label("no positions" if name == "none" else name),
            bar(own.mean(), PLAIN if name == "none" else BLUE, 420, 30),
            label(f"{own.mean():.0%}"),
        ]
        for name, own in runs.items()
    ]
    measure = aside('accuracy at telling "dog bites man" from "man bites dog"; a guess gets 50%')
    finding = "Without positions, a model can only guess who bites whom"
    return Sheet(
        "Kinds of position, on a task of word order" if results else finding,
        column(grid(cells, (14, 22), END), measure, gap=30),
        {"accuracy": runs},
        f"A text of {found['trained_length']} tokens has such a clause at a random place, and "
        f"comes in both orders. Each bar is the mean of {len(found['seeds'])} seeds. {about}",
        origin="Measured with toy models, on generated texts",
    )


def labels_saved(results: Any = None) -> Sheet:
    """Pretrained against random weights, by the number of labelled examples."""
    found, about = recorded("labels-saved", results)
    curves: dict[str, tuple[list[int], list[float]]] = {}
    for own in found["results"]:
        examples, accuracies = curves.setdefault(own["start"], ([], []))
        examples.append(own["examples"])
        accuracies.append(100 * own["mean"])

    def plot(axes: Axes) -> None:
        lines(axes, curves, "labelled examples", "accuracy on SST-2 dev, %", log_x=examples)
        axes.set_ylim(bottom=min(50, axes.get_ylim()[0]))
        legend(axes)

    return Sheet(
        "Accuracy by the number of labels" if results else "Pre-training saves labelled data",
        chart(plot, 620),
        {"results": found["results"]},
        f"BERT-tiny starts from its pretrained weights or from random ones. Each point is the mean "
        f"of {len(found['seeds'])} seeds, and guessing gives 51%. {about}",
        origin="Measured with a real model: BERT-tiny",
    )


def _span(words: str) -> str:
    return "–".join(dict.fromkeys(words.split(" to ")))
