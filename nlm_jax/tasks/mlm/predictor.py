"""A masked language model at work: the likeliest tokens for each mask in a text."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from nlm_jax import console, hub
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import RunConfig, Source
from nlm_jax.data.batching.covering import every_shape
from nlm_jax.data.batching.packing import fill_tokens, power_of_two, token_places
from nlm_jax.data.layouts.corpus import read_corpus
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.data.reading import NO_MASK
from nlm_jax.errors import BadText, NlmError
from nlm_jax.inference.forward import batches, results
from nlm_jax.models import MaskedLanguageModel
from nlm_jax.tasks.base.predictor import Examples, Predictor
from nlm_jax.tasks.mlm.masked_text import USUAL_LENGTH, MaskedText, indices_of
from nlm_jax.tasks.mlm.spans import Spans, tokenised
from nlm_jax.tokenizers import Tokenizer
from nlm_jax.tokenizers.windows import Windowed

MASK = "[MASK]"  # which stands for any model's own mask token
BEST = 5
Fills = list[dict[str, Any]]


class MaskPredictor(Predictor):
    def _load(self, config: NetworkConfig) -> Any:
        return hub.build_masked_model(
            self._folder, config, self._mesh, self._folder.tells_next_sentences
        )

    @cached_property
    def mask(self) -> str:
        self._folder.check_masking(1)
        return self._folder.tokenizer.tokens([self._folder.tokenizer.mask_id or 0])[0]

    def problem(self, texts: Texts) -> str | None:
        has_mask = any(mask in text for text in texts for mask in (MASK, self.mask))
        return None if has_mask else NO_MASK

    def predict(self, examples: Examples, config: RunConfig) -> list[dict[str, Any]]:
        folder, mask = self._folder, self.mask
        for index, texts in enumerate(examples):
            if self.problem(texts):
                raise BadText(
                    index,
                    texts[0],
                    "has no mask to fill."
                    f"\nWrite {MASK} for each token that is to be filled in. To classify texts, "
                    f"train a head: nlm train classify --model {folder.name} --data FILE",
                )
        if not examples:
            return []
        spelled = [tuple(text.replace(MASK, mask) for text in texts) for texts in examples]
        windowed = folder.windows(spelled, max_length := self._max_length(config))
        if windowed.encoded.truncated.any():
            raise NlmError(
                f"The first text of a long pair may take only half of {max_length} tokens.\n"
                "Shorten it, or give both as one text."
            )
        return [
            {"fills": f} for f in fills_for(self.module, windowed, folder.tokenizer, self._mesh)
        ]

    def warm_up(self, config: RunConfig) -> None:
        with every_shape(self._max_length(config)):
            self.predict([(MASK,)], config)

    def evaluate(self, source: Source, config: RunConfig) -> dict[str, Any]:
        folder, details = self._folder, self._folder.details
        corpus = read_corpus(source, config.data, folder.columns)
        console.say(corpus.describe())
        folder.check_masking(length := self._max_length(config, USUAL_LENGTH))
        whole = corpus.whole
        text = tokenised(corpus, whole, folder.tokenizer, details.get("whole_words", False))
        pairs = details.get("next_sentence", folder.tells_next_sentences)
        spans = Spans(text, folder.tokenizer, length, pairs)
        masked = MaskedText(spans, folder, details.get("mask_share", config.train.mask_share))
        if not masked.can_be_scored:
            raise NlmError(
                f"{corpus.source} is too short for a token to be masked.\nGive more text."
            )
        return masked.metrics(self.module, self._mesh) | {"tokens": spans.tokens}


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

    def work() -> Iterator[tuple[Any, dict]]:
        for placement, length in batches(model, encoded.lengths, mesh):
            places = token_places(encoded, placement, length)
            most = wanted[places].sum(1).max()
            at, real = indices_of(wanted[places], power_of_two(max(most, 1)))
            masked = np.take_along_axis(places, at, 1)
            yield (masked, real), fill_tokens(encoded, placement, length) | {"masked": at}

    found = {}
    for (masked, real), (scores, ids) in results(model, mesh, _best, work()):
        for place, *best in zip(masked[real], ids[real], scores[real], strict=True):
            found[place] = [_fill(tokenizer, *one) for one in zip(*best, strict=True)]
    return [[found[place] for place in some] for some in masks]


def _fill(tokenizer: Tokenizer, index: int, score: float) -> dict[str, Any]:
    text = tokenizer.decode([int(index)]).strip() or tokenizer.tokens([index])[0]
    return {"token": text, "score": float(score)}


def _best(
    model: MaskedLanguageModel, inputs: dict
) -> tuple[Float[Array, "rows masks best"], Int[Array, "rows masks best"]]:
    return jax.lax.top_k(jax.nn.softmax(model(**inputs)[0]), BEST)
