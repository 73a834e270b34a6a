"""The likeliest tokens for each mask in a text."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from nlm_jax.data.packing import cover, fill_tokens, power_of_two, token_places
from nlm_jax.models import MaskedLanguageModel
from nlm_jax.sharding import row_devices
from nlm_jax.tasks.inference import runner
from nlm_jax.tasks.mlm import indices_of
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.windows import Windowed

BEST = 5
Fills = list[dict[str, Any]]


def fills_for(
    model: MaskedLanguageModel, windowed: Windowed, tokenizer: Tokenizer, mesh: Mesh
) -> list[list[Fills]]:
    """For each mask of each example, from the window that gives it the most context."""
    encoded, masks = windowed.encoded, []
    for number, windows in enumerate(windowed.windows):
        first_text = np.arange(windows[0].start, windows[0].at)
        places = np.concatenate([first_text, windowed.central(number)])
        masks.append(places[encoded.ids[places] == tokenizer.mask_id].tolist())
    wanted = np.zeros(len(encoded.ids) + 1, bool)  # the last stands for the padding
    wanted[[place for some in masks for place in some]] = True

    run, found = runner(model, mesh, _best), {}
    for placement, length in cover(encoded.lengths, row_devices(mesh)):
        places = token_places(encoded, placement, length)
        if most := wanted[places].sum(1).max():
            at, real = indices_of(wanted[places], power_of_two(most))
            scores, ids = run(fill_tokens(encoded, placement, length) | {"masked": at})
            for place, *best in zip(
                np.take_along_axis(places, at, 1)[real], ids[real], scores[real], strict=True
            ):
                found[place] = [_fill(tokenizer, *one) for one in zip(*best, strict=True)]
    return [[found[place] for place in some] for some in masks]


def _fill(tokenizer: Tokenizer, index: int, score: float) -> dict[str, Any]:
    text = tokenizer.decode([int(index)]).strip() or tokenizer.tokens([index])[0]
    return {"token": text, "score": float(score)}


def _best(
    model: MaskedLanguageModel, inputs: dict
) -> tuple[Float[Array, "rows masks best"], Int[Array, "rows masks best"]]:
    return jax.lax.top_k(jax.nn.softmax(model(**inputs)[0]), BEST)
