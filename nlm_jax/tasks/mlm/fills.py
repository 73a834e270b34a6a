"""The likeliest tokens for the masks in a text."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from nlm_jax.data.batching.packing import Placement, fill_tokens, power_of_two, token_places
from nlm_jax.inference.forward import batches, results, warm_up
from nlm_jax.tasks.mlm.masked_text import indices_of
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.encoded import Encoded, Windowed

BEST = 5
Fills = list[dict[str, Any]]


def fills_for(
    module: Any, windowed: Windowed, tokenizer: Tokenizer, mesh: Mesh
) -> list[list[Fills]]:
    """Fill each mask of each example, from the window that gives it the most context."""
    encoded = windowed.encoded
    masks = []
    for number, windows in enumerate(windowed.windows):
        first_text = np.arange(windows[0].start, windows[0].at)
        places = np.concatenate([first_text, windowed.central(number)])
        masks.append(places[encoded.ids[places] == tokenizer.mask_id].tolist())
    wanted = np.zeros(len(encoded.ids) + 1, bool)  # The last stands for the padding.
    wanted[[place for some in masks for place in some]] = True

    def work() -> Iterator[tuple[Any, dict]]:
        for placement, length in batches(module, encoded.lengths, mesh):
            places = token_places(encoded, placement, length)
            most = wanted[places].sum(1).max()
            at, real = indices_of(wanted[places], power_of_two(max(most, 1)))
            masked = np.take_along_axis(places, at, 1)
            yield (masked, real), fill_tokens(encoded, placement, length) | {"masked": at}

    found = {}
    for (masked, real), (scores, ids) in results(module, mesh, _best, work()):
        for place, *best in zip(masked[real], ids[real], scores[real], strict=True):
            found[place] = [_fill(tokenizer, *one) for one in zip(*best, strict=True)]
    return [[found[place] for place in some] for some in masks]


def warm_up_fills(module: Any, mesh: Mesh, max_length: int) -> None:
    """Compile `fills_for` for rows of each shape that have one mask."""

    def with_a_mask(encoded: Encoded, placement: Placement, length: int) -> dict[str, np.ndarray]:
        masked = np.zeros((len(placement), 1), np.int32)
        return fill_tokens(encoded, placement, length) | {"masked": masked}

    warm_up(module, mesh, max_length, with_a_mask, _best)


def _fill(tokenizer: Tokenizer, index: int, score: float) -> dict[str, Any]:
    text = tokenizer.decode([int(index)]).strip() or tokenizer.tokens([index])[0]
    return {"token": text, "score": float(score)}


def _best(
    module: Any, inputs: dict
) -> tuple[Float[Array, "rows masks best"], Int[Array, "rows masks best"]]:
    return jax.lax.top_k(jax.nn.softmax(module(**inputs, key=None)[0]), BEST)
