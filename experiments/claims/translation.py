"""German to English on Multi30k, for the experiments that compare translators."""

from pathlib import Path
from typing import Any

import nlm_jax
from experiments.claims import DATA


def files(split: str) -> list[Path]:
    return [DATA / f"multi30k/{split}.{language}" for language in ("de", "en")]


def translator(run: Path, settings: dict[str, Any]) -> nlm_jax.Model:
    data = {"data": files("train"), "eval_data": files("val")}
    return nlm_jax.train("translate", **data, out=run, settings=settings | {"eval.lowercase": True})
