"""What BLEU do the RNNs and the Transformer reach in three epochs, and for how many FLOPs?"""

from pathlib import Path
from typing import Any

from experiments.claims import runs_folder
from experiments.claims.translation import files, translator
from experiments.results import record
from nlm_jax.tasks.translate import metrics

RECIPE = {"train.epochs": 3, "tokenizer.vocab_size": 4000, "train.seed": 0, "decode.beams": 5}
MODELS = ("rnn-bahdanau", "rnn", "rnn-luong", "transformer-tiny")


def measure(name: str, out: Path) -> dict[str, Any]:
    model = translator(out / name, RECIPE | {"model.name": name})
    sources, targets = (path.read_text("utf-8").splitlines() for path in files("test_2016_flickr"))
    written = model(sources, settings={"decode.beams": RECIPE["decode.beams"]})
    outputs = [each["text"] for each in written]
    return {"validation": model.results, "test_bleu": metrics(outputs, targets, True)["bleu"]}


if __name__ == "__main__":
    out = runs_folder(__doc__) / "translators"
    record("translators", {"settings": RECIPE, "models": {n: measure(n, out) for n in MODELS}})
