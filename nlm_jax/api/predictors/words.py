"""word2vec and ELMo at work."""

from functools import cached_property
from typing import Any, NoReturn, Self

from nlm_jax import console
from nlm_jax.api.predictors.encoder import BareEncoder, Examples
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import RunConfig, Source
from nlm_jax.data.corpus import read_corpus
from nlm_jax.data.lines import tokenised_lines
from nlm_jax.data.text import composed
from nlm_jax.data.word_sets import read_word_set
from nlm_jax.errors import BadText, NlmError
from nlm_jax.models.bilm import BiLM
from nlm_jax.models.word2vec import Word2Vec
from nlm_jax.tasks import lm
from nlm_jax.tasks.next_token import mean_loss
from nlm_jax.tasks.word_space import WordSpace


class WordFinder(BareEncoder):
    def _load(self, config: NetworkConfig) -> Any:
        if self._folder.holds("predicted"):
            return self._folder.whole(Word2Vec, config, self._mesh)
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
        if examples and len(examples[0]) > 1:
            raise NlmError(f"{self._folder.name} reads one text at a time.\nLeave out --pair.")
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


class TwoWayReader(BareEncoder):
    def _load(self, config: NetworkConfig) -> Any:
        return self._folder.whole(BiLM, config, self._mesh)

    def evaluate(self, source: Source, config: RunConfig) -> dict[str, Any]:
        folder = self._folder
        corpus = read_corpus(source, config.data, folder.columns)
        console.say(corpus.describe())
        tokens = tokenised_lines(corpus, range(corpus.characters), folder.tokenizer, framed=True)
        windows = lm.Windows(tokens, self._max_length(config))
        loss = mean_loss(self.module, windows, self._mesh)
        return lm.metrics(loss) | {"tokens": int(windows.sizes.sum())}

    def _refuse(self) -> NoReturn:
        name = self._folder.name
        raise NlmError(
            f"{name} gives vectors, and has no head to predict with.\n"
            f"Use nlm embed, or train a head: nlm train classify --model {name} --data FILE"
        )
