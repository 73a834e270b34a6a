"""The figures of the lectures by Zdeněk Kasner, Thang Vu and Sara Pohland.

Each is a function that returns a Sheet. Its arguments are what a user can change, and its
docstring is its line in the list.
"""

from collections.abc import Callable

from nlm_jax.figures.lectures import (
    attention,
    bert_diagrams,
    decoding,
    measured,
    positions,
    pretrained,
    published,
    recurrent_diagrams,
    self_attention,
    tokenization,
    transformer_diagrams,
    translation,
    worked,
)
from nlm_jax.figures.pages import Sheet

TOPICS: dict[str, tuple[Callable[..., Sheet], ...]] = {
    "Worked examples": worked.FIGURES,
    "Tokenization": tokenization.FIGURES,
    "Before the Transformer": recurrent_diagrams.FIGURES,
    "Attention": attention.FIGURES + self_attention.FIGURES,
    "Positions": positions.FIGURES,
    "The Transformer": transformer_diagrams.FIGURES,
    "The running example": translation.FIGURES + decoding.FIGURES,
    "BERT": bert_diagrams.FIGURES + pretrained.FIGURES,
    "Published tables": published.FIGURES,
    "Measured comparisons": measured.FIGURES,
}
