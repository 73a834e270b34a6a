"""Word vectors at work."""

from functools import cached_property
from typing import Any, Self

from nlm_jax import console, hub
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import RunConfig, Source
from nlm_jax.data.formats.text import composed
from nlm_jax.data.layouts.word_sets import read_word_set
from nlm_jax.errors import BadText, NlmError
from nlm_jax.models.word2vec import Word2Vec
from nlm_jax.tasks.base.predictor import Examples, Predictor
from nlm_jax.tasks.word2vec.word_space import WordSpace


class NeighbourPredictor(Predictor):
    def _load(self, config: NetworkConfig) -> Any:
        if self._folder.holds("predicted"):
            return hub.build(self._folder, config, self._mesh, Word2Vec)
        return super()._load(config)

    def __copy__(self) -> Self:
        """A copy is to get other vectors, and so leaves the cached ones behind."""
        other = object.__new__(type(self))
        vars(other).update({name: v for name, v in vars(self).items() if name != "_space"})
        return other

    @cached_property
    def _space(self) -> WordSpace:
        vectors = getattr(self.module, "encoder", self.module).words[...]
        return WordSpace(*self._folder.word_vectors(vectors))

    def predict(self, examples: Examples, config: RunConfig) -> list[dict[str, Any]]:
        self._refuse_pairs(examples)
        return [self._neighbours(index, text) for index, (text,) in enumerate(examples)]

    def _neighbours(self, index: int, text: str) -> dict[str, Any]:
        try:
            return {"neighbours": self._space.neighbours(composed(text))}
        except NlmError as error:
            raise BadText(index, text, f"has no neighbours: {error}") from None

    def evaluate(self, source: Source, config: RunConfig) -> dict[str, Any]:
        questions = read_word_set(source, config.data)
        console.say(questions.describe())
        return self._space.scores(questions)
