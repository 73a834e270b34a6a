"""The two tables of Vu's lecture, with this library's own results under them."""

from typing import Any

from nlm_jax.errors import NlmError
from nlm_jax.figures.drawing import Sheet
from nlm_jax.figures.lectures.records import recorded
from nlm_jax.figures.lectures.subjects import name_of, opened
from nlm_jax.figures.shapes import table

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
GLUE_METRICS = {"MNLI-m": "accuracy", "MNLI-mm": "accuracy", "QQP": "f1", "QNLI": "accuracy"}
GLUE_METRICS |= {
    "SST-2": "accuracy",
    "CoLA": "matthews",
    "STS-B": "spearman",
    "MRPC": "f1",
    "RTE": "accuracy",
}
GLUE = {
    "Pre-OpenAI SOTA": (80.6, 80.1, 66.1, 82.3, 93.2, 35.0, 81.0, 86.0, 61.7),
    "BiLSTM + ELMo + attention": (76.4, 76.1, 64.8, 79.8, 90.4, 36.0, 73.3, 84.9, 56.8),
    "OpenAI GPT": (82.1, 81.4, 70.3, 87.4, 91.3, 45.4, 80.0, 82.3, 56.0),
    "BERT-base": (84.6, 83.4, 71.2, 90.5, 93.5, 52.1, 85.8, 88.9, 66.4),
    "BERT-large": (86.7, 85.9, 72.1, 92.7, 94.9, 60.5, 86.5, 89.3, 70.1),
}
RECORDED_AS = {
    "mnli": "MNLI-m",
    "qqp": "QQP",
    "cola": "CoLA",
    "stsb": "STS-B",
    "mrpc": "MRPC",
    "rte": "RTE",
}


def vaswani_table(results: Any = None, model: tuple = ()) -> Sheet:
    """BLEU against training cost: the paper's, and ours."""
    if model:
        runs = {name_of(own): opened(own).results or {} for own in model}
        if lacking := [name for name, run in runs.items() if "bleu" not in run]:
            raise NlmError(f"{lacking[0]} has no BLEU.\nGive a translate run that held pairs out.")
        ours = {name: (run["bleu"], run["flops"]) for name, run in runs.items()}
        data, about = "their own data", "Each is from that run's results.json."
    else:
        found, about = recorded("bottleneck", results)
        ours = {
            n: (own["test_bleu"], own["validation"]["flops"]) for n, own in found["models"].items()
        }
        (long,), data = recorded("multi30k", results)[0]["runs"][:1], "Multi30k"
        ours["transformer-small, for longer"] = long["test"]["bleu"], long["flops"]

    def cells(numbers: tuple) -> list[str]:
        kinds = (".1f", ".1e") * 2
        return [
            "" if n is None else format(n, kind).replace("+", "")
            for n, kind in zip(numbers, kinds, strict=False)
        ]

    return Sheet(
        "The Transformer translated better, for fewer FLOPs",
        table(
            ["", "", "BLEU", "FLOPs", "BLEU, French", "FLOPs, French"],
            [[name, "published", *cells(numbers)] for name, numbers in WMT.items()],
            [[name, f"ours, on {data}", *cells(numbers)] for name, numbers in ours.items()],
            words=2,
        ),
        {"published": WMT, "ours": ours},
        "The published rows are those of Vaswani et al. (2017), from English to German and to "
        f"French. Ours are on other data, so they compare only with each other. {about}",
    )


def glue_table(results: Any = None) -> Sheet:
    """The GLUE table: BERT's paper's, and ours."""
    found, about = recorded("glue-bert-tiny", results)
    means = {RECORDED_AS[task]: own["mean"] for task, own in found["tasks"].items()}
    runs = {
        "BERT-tiny": means | {"SST-2": recorded("sst2-bert-tiny", results)[0]["mean"]},
        "BERT-base": {"MRPC": recorded("mrpc", results)[0]["mean"]},
    }
    ours = {
        name: {task: 100 * own[GLUE_METRICS[task]] for task, own in tasks.items()}
        for name, tasks in runs.items()
    }
    averages = {name: sum(scores) / len(scores) for name, scores in GLUE.items()}
    return Sheet(
        "BERT raised the score on every GLUE task",
        table(
            ["", "", *GLUE_METRICS, "Average"],
            [
                [name, "published, test", *(f"{s:.1f}" for s in (*own, averages[name]))]
                for name, own in GLUE.items()
            ],
            [
                [name, "ours, dev", *(f"{own[t]:.1f}" if t in own else "" for t in GLUE_METRICS)]
                for name, own in ours.items()
            ],
            words=2,
        ),
        {"tasks": list(GLUE_METRICS), "published": GLUE, "averages": averages, "ours": ours},
        "The published rows are those of Devlin et al. (2019). F1 is given for QQP and MRPC, "
        "Matthews for CoLA, Spearman for STS-B, and otherwise accuracy. The averages are "
        "recomputed, which makes the slide's 71.0 for ELMo 70.9. Dev scores do not compare with "
        f"test scores, and our MNLI and QQP are small subsets. {about}",
    )


FIGURES = vaswani_table, glue_table
