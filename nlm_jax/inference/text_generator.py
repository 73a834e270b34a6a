"""Generating text: how much to write, what to do when the positions run out, and the words."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from flax import nnx

from nlm_jax.config.run import DecodeConfig
from nlm_jax.decoding.generate import Strategy, Tokens, generate, padded_size, seeds_for
from nlm_jax.hub import ModelSpec
from nlm_jax.models import Decoder, EncoderDecoder, Seq2Seq

CONTINUATION = 128  # tokens
SHORTEST_TRANSLATION_BUDGET = 32
_alignments = nnx.jit(Seq2Seq.alignments)


@dataclass(frozen=True)
class TextGenerator:
    blueprint: ModelSpec
    model: Decoder | EncoderDecoder | Seq2Seq
    positions: int
    length_ratio: float = 1.0  # of a translator's targets to its sources, in training

    def write(
        self, prompts: Sequence[Tokens], config: DecodeConfig, *, stream: bool = False
    ) -> Iterator[tuple[int, Tokens]]:
        """A prompt's index and all its new tokens so far. The last of an index is its result."""
        strategy, seeds = self._strategy(config), seeds_for(prompts, config.seed)
        if isinstance(self.model, Decoder):
            return self._continue(prompts, config.max_new_tokens, seeds, strategy, stream)
        budgets = [self._budget(len(prompt), config) for prompt in prompts]
        return generate(self.model, prompts, budgets, seeds, strategy, stream=stream)

    def results(self, prompts: Sequence[Tokens], config: DecodeConfig) -> list[Tokens]:
        last = dict(self.write(prompts, config))
        return [last[index] for index in range(len(prompts))]

    def texts(self, prompts: Sequence[Tokens], results: Iterable[Tokens]) -> list[str]:
        return [self.text(prompt, new) for prompt, new in zip(prompts, results, strict=True)]

    def text(self, prompt: Tokens, new: Tokens) -> str:
        """The new text alone. It is decoded behind the prompt, or it would lose a leading space."""
        decode = partial(self.blueprint.tokenizer.generated_text, ends=self.blueprint.stop_ids)
        new = new[:-1] if self.has_ended(new) else new
        context = prompt if isinstance(self.model, Decoder) else []
        before, whole = decode(context), decode(context + new)
        return whole[len(before) :] if whole.startswith(before) else decode(new)

    def alignment(self, source: Tokens, new: Tokens) -> dict[str, Any]:
        """Where an RNN looked in the source, for each token that it wrote."""
        assert isinstance(self.model, Seq2Seq)
        read = [self.model.config.start_id, *new[:-1]]
        length = padded_size(max(len(source), len(read)))
        ids, segments = np.zeros((2, 2, 1, length), np.int32)
        for side, tokens in enumerate((source, read)):
            ids[side, 0, : len(tokens)], segments[side, 0, : len(tokens)] = tokens, 1
        weights = np.asarray(_alignments(self.model, *ids, *segments))[0, : len(new), : len(source)]
        named = self.blueprint.tokenizer.tokens
        return {"source": named(source), "target": named(new), "weights": weights.tolist()}

    def has_ended(self, new: Tokens) -> bool:
        return bool(new) and new[-1] in self.blueprint.stop_ids

    def was_cut(self, prompt: Tokens, new: Tokens, config: DecodeConfig) -> bool:
        """BART and Marian are made to write their end token when they run out of room."""
        is_forced = self.blueprint.constraints.forced_eos_token_id is not None
        has_budget = is_forced and not isinstance(self.model, Decoder)
        return not self.has_ended(new) or (
            has_budget and len(new) == self._budget(len(prompt), config)
        )

    def warm_up(self, config: DecodeConfig) -> None:
        """Compile what one prompt of any length needs, by writing a first token in each shape."""
        lengths, strategy = range(1, self.positions + 1), self._strategy(config)
        if isinstance(self.model, Decoder):  # A budget is cut where the positions run out.
            wanted, half = config.max_new_tokens or CONTINUATION, max(1, self.positions // 2)
            calls = {(length, min(wanted, self.positions - length + 1)) for length in lengths}
            again = half + len(self.blueprint.tokenizer.frame[0])
            calls |= {(again, left) for left in range(1, min(wanted, self.positions - again + 2))}
        else:
            calls = {(length, self._budget(length, config)) for length in lengths}
        for length, budget in {tuple(map(padded_size, call)): call for call in calls}.values():
            next(generate(self.model, [[0] * length], [budget], [0], strategy, stream=True))

    def _strategy(self, config: DecodeConfig) -> Strategy:
        model = self.blueprint
        return Strategy.of(config, model.stop_ids, model.tokenizer.vocab_size, model.constraints)

    def _budget(self, source: int, config: DecodeConfig) -> int:
        """The most tokens of a translation."""
        twice = math.ceil(2 * max(1, self.length_ratio) * source)
        least = max(SHORTEST_TRANSLATION_BUDGET, 2 * self.blueprint.constraints.min_length)
        return min(config.max_new_tokens or max(least, twice), self.positions)

    def _continue(
        self,
        prompts: Sequence[Tokens],
        wanted: int | None,
        seeds: Sequence[int],
        strategy: Strategy,
        stream: bool,
    ) -> Iterator[tuple[int, Tokens]]:
        """A text that fills the model's positions goes on from its last half."""
        wanted, start = wanted or CONTINUATION, self.blueprint.tokenizer.frame[0]
        new: dict[int, Tokens] = {index: [] for index in range(len(prompts))}
        while waiting := [
            (i, n) for i, n in new.items() if len(n) < wanted and not self.has_ended(n)
        ]:
            half = max(1, self.positions // 2)
            contexts = [start + (prompts[i] + n)[-half:] if n else prompts[i] for i, n in waiting]
            contexts = [context[-self.positions :] for context in contexts]
            budgets = [
                min(wanted - len(so_far), self.positions - len(context) + 1)
                for (_, so_far), context in zip(waiting, contexts, strict=True)
            ]
            fresh = [(seeds[index] + len(so_far)) % 2**32 for index, so_far in waiting]
            for at, tokens in generate(
                self.model, contexts, budgets, fresh, strategy, stream=stream
            ):
                index, so_far = waiting[at]
                new[index] = so_far + tokens
                yield index, new[index]
