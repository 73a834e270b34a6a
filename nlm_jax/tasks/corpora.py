"""The corpora of a run that learns from plain text, and how several of them are mixed."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nlm_jax.config.run import DataConfig, RunConfig, Source
from nlm_jax.config.stored import ResumeState
from nlm_jax.data.batching.order import MixedOrder, Order, Shares
from nlm_jax.data.formats.locations import only
from nlm_jax.data.layouts.corpus import Corpus, read_corpus
from nlm_jax.data.reading import Columns
from nlm_jax.errors import NlmError, listing
from nlm_jax.evaluation.metrics import BITS, perplexity
from nlm_jax.hub import ModelSpec
from nlm_jax.tasks.base_model import base_model
from nlm_jax.tasks.batches import TrainingData, later_seed
from nlm_jax.tasks.task import EvalResults, LoadedModel, Metrics, Summary, Task, announced
from nlm_jax.tokenizers.tokenizer import Framing

SHOWN_OF_A_DOCUMENT = 200  # characters


class CorpusTask(Task):
    """The base of the tasks that train an encoder on plain text."""

    def read(self, source: Source, options: DataConfig, usual: Columns | None = None) -> Corpus:
        return read_corpus(source, options, usual)

    def summary(self, reading: Corpus) -> Summary:
        return corpus_summary(reading)


def corpus_summary(reading: Corpus) -> Summary:
    """Summarise a corpus by the start of each document."""
    documents = (p.text[:SHOWN_OF_A_DOCUMENT] for p in reading.passages() if p.first)
    rows = ({"text": text, "label": None} for text in documents)
    return Summary(rows, characters=reading.characters)


class Part(NamedTuple):
    corpus: Any  # a Corpus or, for a task that takes them, TokenArrays
    span: range  # of its characters, or of its tokens


class Corpora:
    """The parts of the corpora that a run trains on, and the parts that it is scored on."""

    def __init__(self, task: Task, config: RunConfig, resume: ResumeState) -> None:
        self.task, self.config, self.resume = task, config, resume
        corpora = self._read(config.data.train or "")
        splits = [(corpus, *corpus.split(config.data.held_out_share)) for corpus in corpora]
        self.trained_on = [Part(corpus, start) for corpus, start, _ in splits]
        self.held_out = [Part(corpus, end) for corpus, _, end in splits]
        self.details = {"task": task.name, "text": corpora[0].columns.text}
        self.fingerprints = {"data.train": _fingerprint(corpora), "data.eval": None}
        if config.data.eval is not None:
            others = self._read(config.data.eval, corpora[0].columns)
            self.held_out = [Part(other, other.whole) for other in others]
            self.fingerprints["data.eval"] = _fingerprint(others)

    def _read(self, given: Source, usual: Columns | None = None) -> list[Any]:
        is_mixed = "data.weights" in self.task.settings and not isinstance(given, str) and given
        sources = given if is_mixed else [only(given)]
        return [announced(self.task.read(source, self.config.data, usual)) for source in sources]

    def base_model(self, framing: Framing, **options: Any) -> ModelSpec:
        """Open the run's base model, with a tokenizer trained on these texts if it has none."""
        texts = (text for corpus, span in self.trained_on for text in corpus.texts(span))
        return base_model(self.task, self.config, texts, framing, self.resume, **options)


class Mixture:
    """The examples of each source, with its share of a batch. One source has a mixture too.

    A source's examples have `sizes`, `scored_tokens`, `counts` of each token, and a `baseline`.
    """

    def __init__(
        self, corpora: Corpora, spec: ModelSpec, sources: Sequence[Any], held_out: Sequence[Any]
    ) -> None:
        options, stored = corpora.config.data, corpora.resume.stored
        self.sources, self.held_out = sources, held_out
        self.is_mixed = len(sources) > 1
        self._paths = [part.corpus.source for part in corpora.trained_on]
        self._names = _names(self._paths)
        self._held_out_names = _names([part.corpus.source for part in corpora.held_out])
        self._sizes = [source.sizes for source in sources]
        self._has_own_eval = options.eval is not None
        self._earlier_runs = len(spec.history)
        self.shares = self._shares(options.weights)
        self.mean_size = self._mean_size(self.shares)
        earlier = []
        # A run with other sources is refused later, by name.
        if stored and np.size(stored["data"]["train"]) == len(sources):
            earlier = stored.get("earlier_weights", [])
        starts = [0, *(until for until, _ in earlier)]
        shares = [*(self._shares(weights) for _, weights in earlier), self.shares]
        self._stages = list(zip(starts, shares, strict=True))

    def _shares(self, weights: Any) -> Shares:
        if weights is None:
            weights = [some.sum() for some in self._sizes]
        elif isinstance(weights, dict):
            spellings = zip(self._paths, self._names, strict=True)
            found = [weights.keys() & {s, Path(s).name, name} for s, name in spellings]
            if {*map(len, found)} != {1} or len(weights) != len(found):
                raise NlmError(
                    f"data.weights names {listing(weights)}, but the sources are "
                    f"{listing(self._names)}.\nName each once, or give a list in their order."
                )
            weights = [weights[key] for (key,) in found]
        if len(weights) != len(self._sizes) or not sum(weights):
            raise NlmError(
                f"data.weights is {list(weights)}, for {len(self._sizes)} source(s).\n"
                "Give one weight for each --data, of which at least one is above 0."
            )
        return np.array(weights, float) / sum(weights)

    def _mean_size(self, shares: Shares) -> float:
        """Return the mean size of the examples, as they are drawn with these shares."""
        means = np.array([some.mean() for some in self._sizes])
        return float(1 / (shares / means).sum() if self.is_mixed else means[0])

    def order(self, config: RunConfig) -> MixedOrder:
        train = config.train
        usual = self._mean_size(self._stages[0][1])
        size = train.batch_size or max(1, round((train.batch_tokens or 0) / usual))
        seed = later_seed(train.seed, self._earlier_runs)
        return MixedOrder(self._sizes, self._stages, size, seed)

    def describe(self) -> list[str]:
        if not self.is_mixed:
            return []
        each = zip(self._names, self.shares, self._sizes, strict=True)
        return [
            f"  {name}: {share:.1%} of each batch, from {s.sum():,} tokens"
            for name, share, s in each
        ]

    def scores(self, score: Callable[[Any], Metrics]) -> Metrics:
        """Average a score over the held-out sources that can have one, and add each one's loss."""
        tokens = np.array([source.scored_tokens for source in self.held_out])
        found = {at: score(source) for at, source in enumerate(self.held_out) if tokens[at]}
        if len(tokens) == 1 or not found:
            return found.get(0, {})
        by_tokens = self._has_own_eval or not self.shares[tokens > 0].any()
        weights = tokens if by_tokens else self.shares
        means = {}
        for name in dict.fromkeys(name for scores in found.values() for name in scores):
            having = [at for at in found if name in found[at]]
            shares = weights[having] if weights[having].any() else None
            means[name] = float(np.average([found[at][name] for at in having], weights=shares))
        if BITS in means:  # Its mean is over the bytes, and not over the tokens.
            having = [at for at in found if BITS in found[at]]
            nats = np.array([weights[at] * found[at]["loss"] for at in having])
            if nats.any():
                means[BITS] = float(nats.sum() / (nats / [found[at][BITS] for at in having]).sum())
        each = {f"loss/{self._held_out_names[at]}": found[at]["loss"] for at in found}
        return means | {"perplexity": perplexity(means["loss"])} | each

    def metrics(self, model: LoadedModel) -> Metrics:
        return self.scores(lambda source: source.metrics(model))

    def drawn(self, config: RunConfig, examples: int) -> Metrics:
        """Count the tokens that each source has given, and the epochs that they amount to."""
        if not self.is_mixed:
            return {}
        counts = self.order(config).tokens_in(examples)
        each = list(zip(self._names, counts, self._sizes, strict=True))
        tokens = {f"tokens/{name}": count for name, count, _ in each}
        return tokens | {f"epochs/{name}": count / int(sizes.sum()) for name, count, sizes in each}

    def results(self, scores: Metrics, vocab_size: int, spent: Metrics) -> EvalResults:
        """Set a model's scores beside those of a unigram model of an epoch of the mixture."""
        if not scores:
            return EvalResults(spent, {})
        counts = np.array([source.counts(vocab_size) for source in self.sources])
        mixed = (self.shares / counts.sum(1) * counts.sum()) @ counts
        baseline = self.scores(lambda source: source.baseline(mixed))
        guess = "ignores the context, and goes by how common each token is in training"
        return EvalResults(scores | {"baseline": baseline} | spent, {"baseline": guess})


@dataclass(frozen=True, kw_only=True)
class MixedData(TrainingData):
    mixture: Mixture

    def order(self, config: RunConfig) -> Order:
        return self.mixture.order(config) if self.mixture.is_mixed else super().order(config)


def _fingerprint(corpora: list[Any]) -> str:
    first, *others = each = [corpus.fingerprint for corpus in corpora]
    return hashlib.sha256("".join(each).encode()).hexdigest() if others else first


def _names(sources: list[str]) -> list[str]:
    """Name the sources as briefly as keeps them apart."""
    if len(set(sources)) < len(sources):
        raise NlmError(f"A source is given twice: {listing(sources)}.\nRaise its weight instead.")
    paths = list(map(Path, sources))
    tries = (
        [path.stem for path in paths],
        [path.name for path in paths],
        ["/".join(path.parts[-2:]) for path in paths],
    )
    return next((names for names in tries if len({*names} - {"*"}) == len(names)), sources)
