"""What a model may not write: banned and forced tokens, repeats, and ending too soon."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

NO_TOKEN = -1


@dataclass(frozen=True)
class Constraints:
    """The fields have the names and the meanings that they have in generation_config.json."""

    repetition_penalty: float = 1.0  # on the scores of tokens so far (Keskar et al. 2019)
    no_repeat_ngram_size: int = 0
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    min_length: int = 0  # with the prompt, or with a translator's start token
    min_new_tokens: int | None = None  # which wins over min_length
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | tuple[int, ...] | None = None
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    renormalize_logits: bool = False  # after all the above, which only beams notice

    def applied(
        self,
        scores: Float[Array, "rows vocabulary"],
        new: Int[Array, "rows new"],
        steps: Int[Array, ""],
        *,
        prompts: Int[Array, "rows length"],
        budgets: Int[Array, " rows"],
        ends: tuple[int, ...],
    ) -> Float[Array, "rows vocabulary"]:
        """Return the next token's scores under the constraints.

        `new` holds `steps` tokens so far. `prompts` are padded on the left with `NO_TOKEN`.
        """
        if self == NO_CONSTRAINTS:
            return scores
        rows, vocabulary = scores.shape
        longest = max(1, self.no_repeat_ngram_size, *map(len, self.bad_words_ids))
        written = jnp.where(jnp.arange(new.shape[1]) < steps, new, NO_TOKEN)
        history = jnp.hstack([jnp.full((rows, longest), NO_TOKEN), prompts, written])
        latest = jax.lax.dynamic_slice_in_dim(history, prompts.shape[1] + steps, longest, axis=1)
        length = (prompts != NO_TOKEN).sum(1, keepdims=True) + steps

        def among(tokens: Array | tuple[int, ...] | int) -> Bool[Array, "rows vocabulary"]:
            sequences = jnp.atleast_2d(jnp.asarray(tokens, jnp.int32))
            flags = jnp.zeros((rows, vocabulary), bool)
            row = jnp.arange(rows)[:, None]
            columns = jnp.where(sequences < 0, vocabulary, sequences)
            return flags.at[row, columns].set(True, mode="drop")

        def completing(phrases: Int[Array, "#rows many size"]) -> Bool[Array, "rows vocabulary"]:
            before = latest[:, None, longest + 1 - phrases.shape[-1] :]
            matches = ((phrases[..., :-1] == before) & (before != NO_TOKEN)).all(-1)
            return among(jnp.where(matches, phrases[..., -1], NO_TOKEN))

        penalty = self.repetition_penalty
        penalised = jnp.where(scores < 0, scores * penalty, scores / penalty)
        scores = jnp.where(among(history), penalised, scores)
        is_short = length < self.min_length if self.min_new_tokens is None else False
        banned = among(ends) & (is_short | (steps < (self.min_new_tokens or 0)))
        if size := self.no_repeat_ngram_size:
            starts = jnp.arange(history.shape[1] - size + 1)
            banned |= completing(history[:, starts[:, None] + jnp.arange(size)])
        words = [word for word in self.bad_words_ids if word[1:] or word[0] not in ends]
        for size in sorted(set(map(len, words))):
            banned |= completing(jnp.array([[word for word in words if len(word) == size]]))
        scores = jnp.where(banned, -jnp.inf, scores)

        first = self.forced_bos_token_id
        last = self.forced_eos_token_id
        for token, now in (first, length == 1), (last, steps == budgets[:, None] - 1):
            if token is not None:
                scores = jnp.where(now, jnp.where(among(token), 0, -jnp.inf), scores)
        was_forced = (length - steps == 1) & (first is not None)
        at_first = among(self.begin_suppress_tokens) & (steps == was_forced)
        scores = jnp.where(among(self.suppress_tokens) | at_first, -jnp.inf, scores)
        return jax.nn.log_softmax(scores) if self.renormalize_logits else scores


NO_CONSTRAINTS = Constraints()
