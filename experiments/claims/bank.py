"""Does "bank" get one vector, or one for each sense? The sentences are model-labelled."""

from pathlib import Path
from typing import Any

import numpy as np

import nlm_jax
from experiments.claims import runs_folder
from experiments.claims.pretrained import bilm, word_vectors
from experiments.results import record

BERT = "google-bert/bert-base-uncased"
MONEY = (
    "she keeps her savings in a bank near the station",
    "he asked the bank for a loan to buy the house",
    "interest rates at the bank rose again in march",
    "they paid the check into the bank on friday",
    "my account at the bank was empty by the end of the month",
    "thieves robbed a bank and took the cash",
    "the company owes the bank ten million dollars",
    "after the merger the bank closed half of its branches",
)
RIVER = (
    "she sat on the grassy bank and watched the water",
    "he pulled the boat up onto the bank of the river",
    "reeds grow along the bank where the stream bends",
    "they swam across to the far bank before dark",
    "the flood washed away the bank below the bridge",
    "ducks were asleep on the muddy bank by the lake",
    "the village lies on the east bank of the canal",
    "after the rain the steep bank slid into the creek",
)


def vectors_of_bank(model: nlm_jax.Model, layer: int) -> np.ndarray:
    """In each sentence. word2vec has no way to see the rest of it."""
    if model.task == "word2vec":
        return np.array([model.embed("bank") for _ in MONEY + RIVER])
    (bank,) = model.tokenizer.encode_bare(["bank"])[0]
    rows = model.embed(MONEY + RIVER, settings={"embed.pooling": "none", "embed.layer": layer})
    places = (model.tokenizer.encode(text).index(bank) for text in MONEY + RIVER)
    return np.array([row[place] for row, place in zip(rows, places, strict=True)])


def distances(vectors: np.ndarray) -> dict[str, float]:
    """Mean cosine distances, and how often a vector's nearest other is of its own sense."""
    units = vectors.astype(float) / np.linalg.norm(vectors.astype(float), axis=1, keepdims=True)
    apart, senses = (1 - units @ units.T).round(9), np.arange(len(units)) < len(MONEY)
    same, others = senses[:, None] == senses, ~np.eye(len(units), dtype=bool)
    nearest = others & (apart == np.where(others, apart, np.inf).min(1, keepdims=True))
    return {
        "within_a_sense": float(apart[same & others].mean()),
        "between_senses": float(apart[~same].mean()),
        "nearest_is_of_its_sense": float(((nearest & same).sum(1) / nearest.sum(1)).mean()),
    }


def by_layer(name: str | Path) -> list[dict[str, Any]]:
    model = nlm_jax.load(name)
    layers = range(model.encoder.config.layers + 1)
    return [{"layer": layer} | distances(vectors_of_bank(model, layer)) for layer in layers]


if __name__ == "__main__":
    out = runs_folder(__doc__)
    models = {"word2vec": word_vectors(out), "bilm": bilm(out), "bert-base": BERT}
    results = {name: by_layer(model) for name, model in models.items()}
    record("bank", {"money": MONEY, "river": RIVER, "seed": 0, "models": results})
