"""The GLUE experiment files with BERT-tiny, and with small subsets of MNLI and QQP.

NLM_DATA=... python -m experiments.glue
"""

import argparse
import os
from pathlib import Path

from experiments.results import record
from experiments.run import BERT_TINY, over_seeds

TASKS = ("mnli", "qqp", "cola", "stsb", "mrpc", "rte")  # SST-2 has a file of its own
SMALL = {"model.name": BERT_TINY, "train.epochs": 4, "optim.lr": 3e-4}


def subset(task: str) -> dict[str, object]:
    if task not in ("mnli", "qqp"):
        return {}
    folder = Path(os.environ.get("NLM_DATA", ""), "glue_subsets", task.upper())
    files = {"data.train": folder / "train.json", "data.eval": folder / "dev.json"}
    return files | {"data.text": ["text_a", "text_b"], "data.label": "label"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs"), help="where the runs go")
    arguments, files = parser.parse_args(), Path(__file__).parent / "bert"
    out = arguments.out / "glue-bert-tiny"
    results = {
        task: over_seeds(files / f"{task}.toml", out / task, arguments.seeds, SMALL | subset(task))
        for task in TASKS
    }
    record("glue-bert-tiny", {"settings": SMALL, "tasks": results})
