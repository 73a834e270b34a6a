"""The tables of Vu's lecture. Our own results stand apart, since they are on other data."""

from typing import Any

from nlm_jax.errors import NlmError
from nlm_jax.figures.boxes import CENTRE, Box, column, framed, row
from nlm_jax.figures.drawing import Sheet
from nlm_jax.figures.lectures.subjects import name_of, opened, recorded
from nlm_jax.figures.roles import ATTENTION, PLAIN
from nlm_jax.figures.shapes import Line, table
from nlm_jax.figures.text import aside, formula, label, titled
from nlm_jax.report.style import BLUE, INK

VASWANI = "Published by Vaswani et al. (2017)"
# Vaswani et al. (2017): BLEU and training FLOPs, for English to German and then to French.
WMT = {
    "ByteNet": (23.75, None, None, None),
    "Deep-Att + PosUnk": (None, None, 39.2, 1.0e20),
    "GNMT + RL": (24.6, 2.3e19, 39.92, 1.4e20),
    "ConvS2S": (25.16, 9.6e18, 40.46, 1.5e20),
    "MoE": (26.03, 2.0e19, 40.56, 1.2e20),
    "Deep-Att + PosUnk, ensemble": (None, None, 40.4, 8.0e20),
    "GNMT + RL, ensemble": (26.30, 1.8e20, 41.16, 1.1e21),
    "ConvS2S, ensemble": (26.36, 7.7e19, 41.29, 1.2e21),
    "Transformer, base": (27.3, 3.3e18, 38.1, 3.3e18),
    "Transformer, big": (28.4, 2.3e19, 41.8, 2.3e19),
}
# Devlin et al. (2019), on the test sets.
GLUE_TASKS = "MNLI-m", "MNLI-mm", "QQP", "QNLI", "SST-2", "CoLA", "STS-B", "MRPC", "RTE"
GLUE = {
    "Pre-OpenAI SOTA": (80.6, 80.1, 66.1, 82.3, 93.2, 35.0, 81.0, 86.0, 61.7),
    "BiLSTM + ELMo": (76.4, 76.1, 64.8, 79.8, 90.4, 36.0, 73.3, 84.9, 56.8),
    "OpenAI GPT": (82.1, 81.4, 70.3, 87.4, 91.3, 45.4, 80.0, 82.3, 56.0),
    "BERT-base": (84.6, 83.4, 71.2, 90.5, 93.5, 52.1, 85.8, 88.9, 66.4),
    "BERT-large": (86.7, 85.9, 72.1, 92.7, 94.9, 60.5, 86.5, 89.3, 70.1),
}
# The project has recorded these tasks.
METRICS = {"SST-2": "accuracy", "CoLA": "matthews", "STS-B": "spearman", "MRPC": "f1"}
METRICS["RTE"] = "accuracy"
# Vaswani et al. (2017): the cost of a layer, its sequential steps, and its longest path.
COMPLEXITY = {
    "self-attention": (r"n^2 \cdot d", "1", "1"),
    "recurrent": (r"n \cdot d^2", "n", "n"),
    "convolutional": (r"k \cdot n \cdot d^2", "1", r"\log_k n"),
    "restricted self-attention": (r"r \cdot n \cdot d", "1", "n / r"),
}


def three_architectures() -> Sheet:
    """Where attention has taken the place of recurrence."""
    uses = {
        "within the encoder": ("RNN or CNN", "RNN or CNN", "attention"),
        "within the decoder": ("RNN or CNN", "RNN or CNN", "attention"),
        "between the two": ("one fixed vector", "attention", "attention"),
    }

    def cell(kind: str) -> Box:
        return framed(label(kind), ATTENTION if kind == "attention" else PLAIN, 180, 16)

    cells: list[Line] = [[where, *map(cell, kinds)] for where, kinds in uses.items()]
    return Sheet(
        "The Transformer uses attention everywhere",
        table(["", "seq2seq", "seq2seq with\nattention", "Transformer"], cells, CENTRE, (22, 26)),
        uses,
        "The comparison is Lena Voita's, as Vu's lecture shows it.",
        origin="After Lena Voita",
    )


def complexity_table() -> Sheet:
    """The cost, the sequential steps and the path length of four kinds of layer."""
    cells: list[Line] = [
        [name, *(formula(f"O({own})", size=24) for own in row)] for name, row in COMPLEXITY.items()
    ]
    header = ["layer", "cost", "sequential\nsteps", "longest\npath"]
    key = aside("n is the length, d the width, k the kernel's size, and r the window's.")
    return Sheet(
        "Self-attention pays n² for short paths and no waiting",
        column(table(header, cells, CENTRE, (50, 22)), key, gap=30),
        COMPLEXITY,
        "The table is that of Vaswani et al. (2017). The convolution's path needs dilation, and is "
        "O(n / k) without it. The figure complexity shows the costs as counted.",
        origin=VASWANI,
    )


def vaswani_table(results: Any = None, model: tuple = ()) -> Sheet:
    """BLEU against training cost, as published."""

    columns = [[n for n in own if n is not None] for own in zip(*WMT.values(), strict=True)]
    best = [min(own) if at % 2 else max(own) for at, own in enumerate(columns)]

    def cell(at: int, number: float | None) -> Box:
        if number is None:
            return Box()
        return _marked(_power(number) if at % 2 else label(f"{number:.1f}"), number == best[at])

    def cells(*numbers: Any) -> Line:
        return [cell(at, number) for at, number in enumerate(numbers)]

    ours = {}
    about = ""
    if model:
        runs = {name_of(own): opened(own).results or {} for own in model}
        if lacking := [name for name, run in runs.items() if "bleu" not in run]:
            raise NlmError(f"{lacking[0]} has no BLEU.\nGive a translate run that held pairs out.")
        ours = {name: (run["bleu"], run["flops"]) for name, run in runs.items()}
    elif results:
        found, about = recorded("translators", results)
        ours = {
            n: (own["test_bleu"], own["validation"]["flops"]) for n, own in found["models"].items()
        }
    rows = [
        [label(name, BLUE if "Transformer" in name else INK), *cells(*own)]
        for name, own in WMT.items()
    ]
    header = ["", "German\nBLEU", "\nFLOPs", "French\nBLEU", "\nFLOPs"]
    tables = [table(header, rows, gaps=(34, 5))]
    note = "The table is that of Vaswani et al. (2017), for translation from English on WMT 2014. "
    note += "The highest BLEU and the fewest FLOPs of each column are marked. "
    if ours:
        others = [[name, *cells(*own)] for name, own in ours.items()]
        apart = table(["on other data", "BLEU", "FLOPs"], others)
        tables.append(framed(apart, PLAIN, pad=14, fill=0.08))
        note += "The framed runs are on other data, so they compare only with each other. "
    return Sheet(
        "The big Transformer beat ensembles, for fewer FLOPs",
        row(*tables, gap=40),
        {"published": WMT, "ours": ours},
        note + about,
        origin=VASWANI,
    )


def glue_table(results: Any = None) -> Sheet:
    """The GLUE table of BERT's paper. With results, also BERT-base as it was fine-tuned here."""
    averages = {name: sum(scores) / len(scores) for name, scores in GLUE.items()}
    scores = {name: (*own, averages[name]) for name, own in GLUE.items()}
    best = [max(own) for own in zip(*scores.values(), strict=True)]
    rows = [
        [
            label(name, BLUE if "BERT" in name else INK),
            *(_marked(label(f"{n:.1f}"), n == most) for n, most in zip(own, best, strict=True)),
        ]
        for name, own in scores.items()
    ]
    header = ["", *(task.replace("MNLI-", "MNLI\n") for task in GLUE_TASKS), "mean"]
    parts = [table(header, rows, gaps=(12, 16))]
    ours, about = {}, ""
    if results:
        runs = {task: recorded(task.lower().replace("-", ""), results) for task in METRICS}
        ours = {task: 100 * found["mean"][METRICS[task]] for task, (found, _) in runs.items()}
        here = row(*(label(f"{task} {score:.1f}") for task, score in ours.items()), gap=28)
        apart = titled("BERT-base fine-tuned by nlm_jax, on the dev sets", here)
        parts.append(framed(apart, PLAIN, pad=18, fill=0.08))
        about = f" Dev scores do not compare with test scores. {runs['CoLA'][1]}"
    return Sheet(
        "BERT raised the score on every GLUE task",
        column(*parts, gap=30),
        {"tasks": GLUE_TASKS, "published": GLUE, "averages": averages, "ours": ours},
        "The table is that of Devlin et al. (2019), with each column's best marked. F1 is given "
        "for QQP and MRPC, Matthews for CoLA, Spearman for STS-B, and otherwise accuracy. The "
        f"means are recomputed, which makes the slide's 71.0 for ELMo 70.9.{about}",
        origin="Published by Devlin et al. (2019), on the test sets",
    )


def _marked(number: Box, is_best: bool) -> Box:
    return framed(number, BLUE if is_best else "white", pad=3, fill=0.25)


def _power(number: float) -> Box:
    digits, exponent = f"{number:.1e}".split("e")
    return formula(rf"{digits} \cdot 10^{{{int(exponent)}}}")
