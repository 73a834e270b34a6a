"""Generating text: how much to write, what to do when the positions run out, and the words."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Float

from nlm_jax import console
from nlm_jax.config.run import DecodeConfig
from nlm_jax.decoding.generate import Strategy, Tokens, generate, padded_size, seeds_for
from nlm_jax.errors import NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.models import Seq2Seq

CONTINUATION = 128  # tokens
SHORTEST_TRANSLATION_BUDGET = 32
_alignments = nnx.jit(Seq2Seq.alignments)


@dataclass(frozen=True)
class TextGenerator:
    """A decoder that continues each prompt, or an encoder-decoder that translates it."""

    spec: ModelSpec
    module: Any
    positions: int
    length_ratio: float = 1.0  # of a translator's targets to its sources, in training
    warns_of_cuts: bool = False  # Such a text is meant to end, as a reply or a translation is.

    def predict(self, prompts: Sequence[Tokens], config: DecodeConfig) -> list[dict[str, Any]]:
        """Return each prompt's new text and, where it is asked for, its alignment."""
        if not config.alignments:
            return [{"text": text} for text in self.texts(prompts, config)]
        if not isinstance(self.module, Seq2Seq) or self.module.config.attention == "none":
            raise NlmError("decode.alignments is for an RNN with attention.\nLeave it out.")
        return [
            {"text": self._text(source, new), "alignment": self._alignment(source, new)}
            for source, new in zip(prompts, self.results(prompts, config), strict=True)
        ]

    def texts(self, prompts: Sequence[Tokens], config: DecodeConfig) -> list[str]:
        """Return the new text for each prompt."""
        return list(map(self._text, prompts, self.results(prompts, config)))

    def results(self, prompts: Sequence[Tokens], config: DecodeConfig) -> list[Tokens]:
        """Return the new tokens for each prompt."""
        last = dict(self._write(prompts, config))
        results = [last[index] for index in range(len(prompts))]
        self._warn_of_cuts(prompts, results, config)
        return results

    def stream(self, prompt: Tokens, config: DecodeConfig) -> Iterator[str]:
        """Yield the new text for one prompt, piece by piece."""
        shown = 0
        so_far = ""
        new: Tokens = []
        for _, new in self._write([prompt], config, stream=True):
            so_far = self._text(prompt, new)
            # A character may take several tokens, and the next may take back a space.
            whole = len(so_far.rstrip("\ufffd")) - self.spec.tokenizer.unsettled_characters
            if whole > shown:
                yield so_far[shown:whole]
                shown = whole
        if so_far[shown:]:
            yield so_far[shown:]
        self._warn_of_cuts([prompt], [new], config)

    def warm_up(self, config: DecodeConfig) -> None:
        """Compile what one prompt of any length needs, by writing a first token in each shape."""
        lengths = range(1, self.positions + 1)
        if self._translates:
            calls = {(length, self._budget(length, config)) for length in lengths}
        else:  # A budget is cut where the positions run out.
            wanted = config.max_new_tokens or CONTINUATION
            calls = {(length, min(wanted, self.positions - length + 1)) for length in lengths}
            again = max(1, self.positions // 2) + len(self.spec.tokenizer.frame[0])
            calls |= {(again, left) for left in range(1, min(wanted, self.positions - again + 2))}
        for length, budget in {tuple(map(padded_size, call)): call for call in calls}.values():
            next(self._generate([[0] * length], [budget], [0], config, stream=True))

    @property
    def _translates(self) -> bool:
        return self.spec.config.family == "encoder-decoder"

    def _write(
        self, prompts: Sequence[Tokens], config: DecodeConfig, stream: bool = False
    ) -> Iterator[tuple[int, Tokens]]:
        """Yield a prompt's index and all its new tokens so far. The last of an index is final."""
        seeds = seeds_for(prompts, config.seed)
        if not self._translates:
            return self._continue(prompts, seeds, config, stream)
        budgets = [self._budget(len(prompt), config) for prompt in prompts]
        return self._generate(prompts, budgets, seeds, config, stream)

    def _continue(
        self, prompts: Sequence[Tokens], seeds: Sequence[int], config: DecodeConfig, stream: bool
    ) -> Iterator[tuple[int, Tokens]]:
        """Continue each prompt. A text that fills the positions goes on from its last half."""
        wanted = config.max_new_tokens or CONTINUATION
        start = self.spec.tokenizer.frame[0]
        half = max(1, self.positions // 2)
        new: dict[int, Tokens] = {index: [] for index in range(len(prompts))}
        while waiting := [
            (i, n) for i, n in new.items() if len(n) < wanted and not self._has_ended(n)
        ]:
            contexts = [start + (prompts[i] + n)[-half:] if n else prompts[i] for i, n in waiting]
            contexts = [context[-self.positions :] for context in contexts]
            budgets = [
                min(wanted - len(so_far), self.positions - len(context) + 1)
                for (_, so_far), context in zip(waiting, contexts, strict=True)
            ]
            fresh = [(seeds[index] + len(so_far)) % 2**32 for index, so_far in waiting]
            for at, tokens in self._generate(contexts, budgets, fresh, config, stream):
                index, so_far = waiting[at]
                new[index] = so_far + tokens
                yield index, new[index]

    def _generate(
        self,
        prompts: Sequence[Tokens],
        budgets: Sequence[int],
        seeds: Sequence[int],
        config: DecodeConfig,
        stream: bool,
    ) -> Iterator[tuple[int, Tokens]]:
        spec = self.spec
        strategy = Strategy.of(config, spec.stop_ids, spec.tokenizer.vocab_size, spec.constraints)
        return generate(
            self.module, prompts, budgets, seeds, strategy, stream=stream, positions=self.positions
        )

    def _budget(self, source: int, config: DecodeConfig) -> int:
        """Return the most tokens of a translation."""
        twice = math.ceil(2 * max(1, self.length_ratio) * source)
        least = max(SHORTEST_TRANSLATION_BUDGET, 2 * self.spec.constraints.min_length)
        return min(config.max_new_tokens or max(least, twice), self.positions)

    def _text(self, prompt: Tokens, new: Tokens) -> str:
        """Decode the new tokens behind the prompt, since alone they would lose a leading space."""
        decode = partial(self.spec.tokenizer.generated_text, ends=self.spec.stop_ids)
        new = new[:-1] if self._has_ended(new) else new
        context = [] if self._translates else prompt
        before, whole = decode(context), decode(context + new)
        return whole[len(before) :] if whole.startswith(before) else decode(new)

    def _alignment(self, source: Tokens, new: Tokens) -> dict[str, Any]:
        """Return where an RNN looked in the source, for each token that it wrote."""
        weights = alignment(self.module, source, [self.spec.network.start_id, *new[:-1]])
        named = self.spec.tokenizer.tokens
        return {"source": named(source), "target": named(new), "weights": weights.tolist()}

    def _has_ended(self, new: Tokens) -> bool:
        return bool(new) and new[-1] in self.spec.stop_ids

    def _was_cut(self, prompt: Tokens, new: Tokens, config: DecodeConfig) -> bool:
        """Say whether a text ran out of room, where BART and Marian are made to end it."""
        if not self._has_ended(new):
            return True
        is_forced = self._translates and self.spec.constraints.forced_eos_token_id is not None
        return is_forced and len(new) == self._budget(len(prompt), config)

    def _warn_of_cuts(
        self, prompts: Sequence[Tokens], results: Sequence[Tokens], config: DecodeConfig
    ) -> None:
        pairs = zip(prompts, results, strict=True)
        cut = [len(new) for prompt, new in pairs if self._was_cut(prompt, new, config)]
        if not (cut and self.warns_of_cuts):
            return
        if self._translates and max(cut) == self.positions:
            console.warn_of(len(cut), f"text(s) had not ended within the {max(cut)} positions.")
        elif not config.max_new_tokens:
            console.warn_of(len(cut), "text(s) had not ended. For more, set decode.max_new_tokens.")


def alignment(module: Seq2Seq, source: Tokens, read: Tokens) -> Float[np.ndarray, "read source"]:
    """Return the attention that an RNN gives to its source, after each token that it reads."""
    ids, segments = np.zeros((2, 2, 1, padded_size(max(len(source), len(read)))), np.int32)
    for side, tokens in enumerate((source, read)):
        ids[side, 0, : len(tokens)] = tokens
        segments[side, 0, : len(tokens)] = 1
    return np.asarray(_alignments(module, *ids, *segments))[0, : len(read), : len(source)]
