"""Would an accelerator's defaults cost accuracy? Each is tried here on a CPU, over several seeds.

NLM_DATA=... python -m experiments.hardware_defaults [STUDY ...]

A default is judged on rows that are held out of the training file. A test file is scored
afterwards, and chooses nothing.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import nlm_jax
from experiments.results import record, recorded
from nlm_jax.files import read_json

NAME = "hardware-defaults"
NO_DROPOUT = {"model.attention_dropout": 0}
DROPOUT = {"cpu": {}, "no attention dropout": NO_DROPOUT}
LARGER = {"train.batch_size": 128, "optim.lr": 1.4e-4}  # four times the batch, and twice the rate
SHOWN = {"train": ["batch_size", "steps", "precision"], "optim": ["name", "lr"]}


class Study(NamedTuple):
    task: str
    data: str
    metric: str
    variants: dict[str, dict[str, Any]]
    settings: dict[str, Any] | None = None
    test: str | None = None
    seeds: int = 3


STUDIES = {
    "sst2": Study(
        "classify",
        "glue/SST-2/train.tsv",
        "accuracy",
        {"cpu": {}, "both": LARGER | NO_DROPOUT},
        test="glue/SST-2/dev.tsv",
        seeds=2,
    ),
    "banking77": Study(
        "classify", "banking77/train.csv", "accuracy", DROPOUT, test="banking77/test.csv", seeds=5
    ),
    "trec-64": Study(
        "classify", "trec/k64_s0.csv", "accuracy", DROPOUT, test="trec/test.csv", seeds=5
    ),
    "shakespeare-distilgpt2": Study(
        "lm",
        "tinyshakespeare/input.txt",
        "loss",
        DROPOUT,
        {"model.name": "distilbert/distilgpt2", "train.steps": 100, "data.eval_share": 0.03},
    ),
    "ptb-characters": Study(
        "lm",
        "ptb/ptb.train.txt",
        "loss",
        {"cpu": {}, "larger batch": {"train.batch_size": 32, "optim.lr": 4.4e-3}},
        {"tokenizer.name": "character", "model.name": "llama-tiny", "optim.name": "muon"},
    ),
}


def run(study: Study, changes: dict[str, Any], seed: int) -> dict[str, Any]:
    root, settings = Path(os.environ["NLM_DATA"]), (study.settings or {}) | changes
    with tempfile.TemporaryDirectory() as out:
        model = nlm_jax.train(
            study.task, data=root / study.data, out=out, settings=settings | {"train.seed": seed}
        )
        stored = read_json(Path(out, "config.json"))
        assert model.results
        result = {"seed": seed, "held_out": model.results[study.metric]}
        result |= {f"{part}.{key}": stored[part][key] for part in SHOWN for key in SHOWN[part]}
        if study.test:
            result["test"] = model.evaluate(root / study.test)[study.metric]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES), help="by default, all")
    parser.add_argument("--again", action="store_true", help="repeat the recorded runs too")
    arguments = parser.parse_args()
    nlm_jax.heap.tune_for_training()
    results = recorded(NAME).get("studies", {})
    for name in arguments.studies:
        study = STUDIES[name]
        if arguments.again or name not in results:
            results[name] = {"metric": study.metric, "variants": {}}
        for seed in range(study.seeds):
            for variant, changes in study.variants.items():
                found = results[name]["variants"].setdefault(variant, {"changes": changes})
                if len(runs := found.setdefault("runs", [])) <= seed:
                    runs.append(run(study, changes, seed))
                    record(NAME, {"studies": results})


if __name__ == "__main__":
    main()
