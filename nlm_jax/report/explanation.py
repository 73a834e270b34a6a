"""A prediction's explanation, which a notebook shows in colour."""

from collections.abc import Sequence
from typing import Any

from nlm_jax.inference.explanation import pieces_of
from nlm_jax.report.pages import render


class Explanation(dict[str, Any]):
    texts: Sequence[str] = ()

    def _repr_html_(self) -> str:
        answer = f"{self['value']:.4g}" if self["label"] is None else self["label"]
        return render("words", answer=answer, texts=pieces_of(self.texts, self))
