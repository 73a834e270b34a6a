"""Compare characters, BPE and unigram in bits per byte, with the same FLOPs for each model.

NLM_DATA=... python -m experiments.tokenizers_at_equal_flops

A larger vocabulary makes each token dearer, and so gets fewer steps, but more text in each.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import nlm_jax
from experiments.results import record
from nlm_jax import heap
from nlm_jax.config.presets import PRESETS
from nlm_jax.models.cost import training_flops
from nlm_jax.report.style import BLUE, GREY, ORANGE, titled_axes

MODEL, FLOPS, LENGTH, WINDOWS = "modern-tiny", 4e12, 128, 8
CHARACTERS = 54  # the text's own, and four special tokens
SIZES = (500, 2000, 8000)
MOST_UNIGRAMS = 6875  # that this text has. A run that asked for more would get too few steps.
CASES = [
    ("character", CHARACTERS),
    *(("byte-bpe", size) for size in SIZES),
    *(("unigram", min(size, MOST_UNIGRAMS)) for size in SIZES),
]
PICTURE = Path(__file__).parents[1] / "docs/pictures/tokenizers.png"


def trained(kind: str, size: int) -> dict[str, Any]:
    ptb = Path(os.environ["NLM_DATA"], "ptb")
    each_step = WINDOWS * training_flops(replace(PRESETS[MODEL], vocab_size=size), LENGTH)
    steps = round(FLOPS / each_step)
    settings = {"tokenizer.name": kind, "tokenizer.vocab_size": size, "data.max_length": LENGTH}
    settings |= {"train.batch_size": WINDOWS, "train.steps": steps, "train.eval_every": steps}
    model = nlm_jax.train(
        "lm",
        model=MODEL,
        data=ptb / "ptb.train.txt",
        eval_data=ptb / "ptb.valid.txt",
        out=f"runs/tokenizers/{kind}-{size}",
        settings=settings,
    )
    text = (ptb / "ptb.valid.txt").read_text(encoding="utf-8")
    found = {name: model.results[name] for name in ("bits_per_byte", "loss", "flops", "steps")}
    return found | {
        "kind": kind,
        "vocabulary": model.tokenizer.vocab_size,
        "parameters": model.results["parameters"],
        "bytes_per_token": len(text.encode()) / len(model.tokenizer.encode(text)),
    }


def draw(rows: list[dict[str, Any]]) -> None:
    title = "At equal FLOPs, a vocabulary's size matters more than its kind"
    axes = titled_axes(title, "tokens in the vocabulary", "bits per byte, held out", (7.5, 4.2))
    for kind, colour in {"character": GREY, "byte-bpe": BLUE, "unigram": ORANGE}.items():
        own = [(row["vocabulary"], row["bits_per_byte"]) for row in rows if row["kind"] == kind]
        axes.plot(*zip(*own, strict=True), "o-", color=colour, label=kind)
    axes.set_xscale("log")
    axes.set_xticks(sizes := [CHARACTERS, *SIZES], [f"{size:,}" for size in sizes])
    axes.minorticks_off()
    axes.legend(frameon=False)
    axes.figure.figure.savefig(PICTURE, dpi=100)


if __name__ == "__main__":
    heap.tune_for_training()
    rows = [trained(*case) for case in CASES]
    record("tokenizers-at-equal-flops", {"rows": rows})
    draw(rows)
