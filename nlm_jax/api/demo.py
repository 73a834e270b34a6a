"""`nlm demo`: a sentiment classifier from the bundled sentences."""

from importlib import resources
from pathlib import Path

from nlm_jax.api.model import Model
from nlm_jax.api.train import train

# The two examples of Thang Vu's lecture, Transformers (2026). Neither is in the bundled set.
SENTENCES = ("This movie is great", "There are many meaningless points in the documentary film")
REVIEWS = resources.files("nlm_jax.api") / "demo_reviews.tsv"


def train_demo(out: Path, model: str | None) -> Model:
    """Fine-tune on the bundled sentences, which a language model wrote and labelled."""
    with resources.as_file(REVIEWS) as data:
        return train("classify", model=model, data=data, out=out, settings={"train.epochs": 4})
