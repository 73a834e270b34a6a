"""Does one vector for a whole source hurt long sentences? And what does BLEU cost in FLOPs?"""

from pathlib import Path
from typing import Any

from experiments.claims import runs_folder
from experiments.claims.translation import files, translator
from experiments.results import record
from nlm_jax.tasks.translate import metrics
from nlm_jax.training.run_folder import RunFolder

RECIPE = {"train.epochs": 5, "tokenizer.vocab_size": 4000, "train.seed": 0, "decode.beams": 5}
MODELS = ("rnn-bahdanau", "rnn", "rnn-luong", "transformer-tiny")
LENGTHS = ((1, 8), (9, 11), (12, 14), (15, 18), (19, 99))  # words in the source


def measure(name: str, out: Path) -> dict[str, Any]:
    model = translator(out / name, RECIPE | {"model.name": name})
    sources, targets = (path.read_text("utf-8").splitlines() for path in files("test_2016_flickr"))
    written = model(sources, settings={"decode.beams": RECIPE["decode.beams"]})

    def scored(fewest: int, most: int) -> dict[str, Any]:
        chosen = [n for n, source in enumerate(sources) if fewest <= len(source.split()) <= most]
        outputs, references = [written[n]["text"] for n in chosen], [targets[n] for n in chosen]
        bleu = metrics(outputs, references, lowercase=True)["bleu"]
        return {"words": (fewest, most), "sentences": len(chosen), "bleu": bleu}

    results = model.results or {}
    for_a_step = results["flops"] / results["steps"]
    return {
        "validation": results,
        "test_bleu": scored(0, 99)["bleu"],
        "test_by_length": [scored(*lengths) for lengths in LENGTHS],
        "greedy_validation_by_flops": [
            {"flops": line["step"] * for_a_step, "bleu": line["eval_bleu"]}
            for line in RunFolder(out / name).logged()
            if "eval_bleu" in line
        ],
    }


if __name__ == "__main__":
    out = runs_folder(__doc__) / "bottleneck"
    record("bottleneck", {"settings": RECIPE, "models": {n: measure(n, out) for n in MODELS}})
