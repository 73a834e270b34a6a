"""Does "bank" get one vector, or one for each sense? The sentences are model-labelled."""

from pathlib import Path
from typing import Any

import numpy as np

import nlm_jax
from experiments.claims import runs_folder
from experiments.claims.pretrained import bilm, word_vectors
from experiments.results import record
from nlm_jax.config.settings import apply

BERT = "google-bert/bert-base-uncased"
# "the bank" is at the same place in each, or BERT could tell the two sets apart by position.
MONEY = (
    "she keeps money in the bank near the station",
    "he wants loans from the bank to buy a house",
    "interest rates rose at the bank again in march",
    "they paid cash into the bank on friday",
    "my savings account at the bank was empty last month",
    "two armed men robbed the bank and took the cash",
    "the company still owes the bank ten million dollars",
    "after the big merger the bank closed half of its branches",
)
RIVER = (
    "she sat down on the bank and watched the water",
    "he pulled boats onto the bank of the river",
    "tall grass grows along the bank where the stream bends",
    "they swam across to the bank before dark",
    "the flood washed away the bank below the bridge",
    "ducks were asleep on the bank by the lake",
    "the village lies on the bank of the canal",
    "after the heavy rain the bank slid into the creek",
)


def vectors_of_bank(model: nlm_jax.Model, layer: int) -> np.ndarray:
    """In each sentence."""
    (bank,) = model.tokenizer.encode_bare(["bank"])[0]
    config = apply(model._config, {"embed.pooling": "none", "embed.layer": layer})
    rows, encoded = model._embed(MONEY + RIVER, config)  # word2vec's lack its unknown words
    return np.concatenate(rows)[encoded.ids == bank]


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
