"""A published tagger and a published question answerer, scored here and in Transformers.

NLM_DATA=... python -m experiments.published
"""

import json
import os
import tempfile
from pathlib import Path

import nlm_jax
from experiments.peer.fine_tune import published_score
from experiments.results import record

TAGGER, ANSWERER = "dslim/bert-base-NER", "distilbert/distilbert-base-cased-distilled-squad"


def first_questions(squad: Path, count: int, out: Path) -> Path:
    articles = json.loads(squad.read_text("utf-8"))["data"]
    for paragraph in (paragraph for article in articles for paragraph in article["paragraphs"]):
        paragraph["qas"] = paragraph["qas"][:count]
        count -= len(paragraph["qas"])
    out.write_text(json.dumps({"data": articles}), encoding="utf-8")
    return out


def both(task: str, name: str, data: Path) -> dict[str, object]:
    ours = nlm_jax.load(name, settings={"data.max_length": 384}).evaluate(data)
    return {
        "model": name,
        "nlm_jax": ours,
        "transformers_f1": published_score(task, name, data, 384),
    }


if __name__ == "__main__":
    root = Path(os.environ.get("NLM_DATA", ""))
    with tempfile.TemporaryDirectory() as scratch:
        questions = first_questions(
            root / "squad_v1.1/dev-v1.1.json", 1000, Path(scratch, "q.json")
        )
        results = {
            "conll2003_testb": both("tag", TAGGER, root / "conll2003/eng.testb"),
            "squad_first_1000": both("answer", ANSWERER, questions),
        }
    record("published", results, peers=("torch", "transformers"))
