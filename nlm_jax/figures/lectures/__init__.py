"""The figures of the lectures by Zdeněk Kasner, Thang Vu and Sara Pohland.

Each is a function that returns a Sheet. Its arguments are what a user can change, and its
docstring is its line in the list.
"""

from collections.abc import Callable

from nlm_jax.figures.drawing import Sheet
from nlm_jax.figures.lectures import (
    attention,
    decoding,
    measured,
    positions,
    pretrained,
    published,
    recurrent_diagrams,
    tokenization,
    transformer_diagrams,
    translation,
    worked,
)

TOPICS: dict[str, tuple[Callable[..., Sheet], ...]] = {
    "Worked examples": worked.FIGURES,
    "Tokenization": tokenization.FIGURES,
    "Attention": attention.FIGURES,
    "Inside BERT": pretrained.FIGURES,
    "Positions": positions.FIGURES,
    "The running example": translation.FIGURES + decoding.FIGURES,
    "Architectures": transformer_diagrams.FIGURES + recurrent_diagrams.FIGURES,
    "Measured comparisons": measured.FIGURES + published.FIGURES,
}
