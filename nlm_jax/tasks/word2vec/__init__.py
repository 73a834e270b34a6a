"""word2vec: a vector for each word, from the words around it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np

from nlm_jax import hub
from nlm_jax.config.architecture import NetworkConfig, Word2VecConfig
from nlm_jax.config.run import RunConfig, Source, TrainConfig
from nlm_jax.config.stored import ResumeState
from nlm_jax.data.formats.text import composed
from nlm_jax.data.layouts.corpus import tokenised_lines
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.data.layouts.word_sets import read_word_set
from nlm_jax.errors import BadText, NlmError, excerpts
from nlm_jax.hub import ModelSpec
from nlm_jax.models.word_vectors import Word2Vec
from nlm_jax.runtime.sharding import AnyMesh, row_devices
from nlm_jax.tasks.batches import TrainingData
from nlm_jax.tasks.corpora import Corpora, CorpusTask
from nlm_jax.tasks.task import (
    NOTHING_HELD_OUT,
    Defaults,
    EvalResults,
    LoadedModel,
    Metrics,
    Prediction,
    announced,
    refuse_pairs,
)
from nlm_jax.tasks.word2vec.objective import (
    LONGEST_LINE,
    ROW,
    Lines,
    Objective,
    Sampling,
    WordBatches,
)
from nlm_jax.tasks.word2vec.word_space import WordSpace
from nlm_jax.training.interface import SparseLoss, Work

SAMPLES = 12  # words whose neighbours the report shows
USUAL_OBJECTIVE = Objective(Word2VecConfig(), TrainConfig.negatives)


@dataclass(frozen=True)
class WordEmbedding(CorpusTask):
    name: ClassVar = "word2vec"
    network: ClassVar = Word2VecConfig
    default_model: ClassVar = "skip-gram"
    settings: ClassVar = ("train.batch_tokens", "train.negatives", "train.subsample")

    objective: Objective = USUAL_OBJECTIVE
    # A loaded model's words are indexed once for each module, and not for each call.
    spaces: WeakKeyDictionary[Any, WordSpace] = field(
        default_factory=WeakKeyDictionary, compare=False
    )

    def check_settings(self, config: RunConfig) -> None:
        if config.code.optimizer:
            raise NlmError(
                "word2vec updates only the rows that it reads.\nLeave out the optimizer."
            )
        if config.train.precision == "bfloat16":
            raise NlmError("word2vec trains in float32.\nLeave out train.precision.")

    def prepare(self, config: RunConfig, resume: ResumeState) -> TrainingData:
        corpora = Corpora(self, config, resume)
        spec = corpora.base_model("start")
        if spec.is_trained and not spec.holds("predicted"):
            raise NlmError(
                f"{spec.name} has word vectors, but not the second table that training needs.\n"
                "Start from a run of nlm train word2vec, or from skip-gram or cbow."
            )
        if not isinstance(network := spec.network, Word2VecConfig):
            raise NlmError("word2vec trains only its own two tables.\nGive skip-gram or cbow.")
        tokens, scored_tokens = (
            tokenised_lines(*part, spec.tokenizer, framed=False)
            for part in (*corpora.trained_on, *corpora.held_out)
        )
        if not (tokens.lengths > 1).any():
            raise NlmError(
                f"No line of {corpora.trained_on[0].corpus.source} has two known words.\n"
                "Give running text, a sentence or more on each line."
            )
        counts = tokens.counts(spec.tokenizer.vocab_size)
        sampling = Sampling(counts, config.train.subsample, network.window)
        train, held_out = Lines(tokens, sampling), Lines(scored_tokens, sampling)
        words = float(train.sizes.mean())
        products = 2 * (ROW + network.window) * network.width
        scored = held_out.sizes.sum()
        return TrainingData(
            task=replace(self, objective=Objective(network, config.train.negatives)),
            spec=spec,
            max_length=LONGEST_LINE,
            train=train,
            held_out=held_out if scored else None,
            metric_names=("loss",),
            work=Work(words, 6 * products * words * sampling.share_kept),
            fingerprints=corpora.fingerprints,
            details=corpora.details,
            notes=[
                f"Training on {train.sizes.sum():,} known words, of which subsampling keeps "
                f"{sampling.share_kept:.0%} in each epoch",
                f"Evaluation on {scored:,} known words" if scored else NOTHING_HELD_OUT,
            ],
        )

    def defaults(self, data: TrainingData, config: RunConfig) -> Defaults:
        is_cbow = self.objective.config.objective == "cbow"
        settings = {
            "train.batch_tokens": int(np.clip(data.train.sizes.sum() // 100, 256, 8192)),
            "train.precision": "float32",
            "train.patience": 0,
            "optim.beta2": 0.0,  # which plain descent does not have
            "optim.lr": 0.05 if is_cbow else 0.025,
        }
        return Defaults(settings, fewest_steps=1500, epochs=(5, 100))

    def build(self, spec: ModelSpec, network: NetworkConfig, mesh: AnyMesh, seed: int = 0) -> Any:
        if spec.is_trained and not spec.holds("predicted"):
            return hub.build_encoder(spec, network, mesh, seed)
        return hub.build(spec, network, mesh, Word2Vec, seed)

    def batches(
        self, data: Any, config: RunConfig, network: NetworkConfig, mesh: AnyMesh
    ) -> WordBatches:
        return WordBatches(data.train, data.order(config), row_devices(mesh), data.work)

    @property
    def loss(self) -> SparseLoss:  # type: ignore[override]
        """A loss with which `fit` updates only the rows that a batch reads."""
        return SparseLoss(self.objective.rows_read, self.objective.loss_of_rows)

    def evaluate(self, model: LoadedModel, rows: Lines) -> Metrics:
        return self.objective.held_out_loss(model.module, rows, model.mesh)

    def results(self, model: LoadedModel, data: TrainingData, examples: int) -> EvalResults:
        results: dict[str, Any] = {}
        if data.held_out is not None and (scores := self.evaluate(model, data.held_out)):
            results = {**scores, "baseline": {"loss": self.objective.baseline()}}
        space = self._space(model)
        ranks = np.geomspace(1, len(space.words), SAMPLES).astype(int) - 1
        words = [word for word in dict.fromkeys(space.words[r] for r in ranks) if word.isalnum()]
        near = (", ".join(found["word"] for found in space.neighbours(word)) for word in words)
        for_report = {
            "sample_columns": ("word", "nearest"),
            "samples": list(zip(words, near, strict=True)),
            "baseline": "gives every pair of words one score",
        }
        return EvalResults(results, for_report)

    def for_model(self, spec: ModelSpec) -> Self:
        return replace(self, spaces=WeakKeyDictionary())

    def _space(self, model: LoadedModel) -> WordSpace:
        if model.module not in self.spaces:
            table = getattr(model.module, "encoder", model.module).words[...]
            self.spaces[model.module] = WordSpace(*model.spec.word_vectors(table))
        return self.spaces[model.module]

    def predict(self, model: LoadedModel, examples: Sequence[Texts]) -> list[Prediction]:
        refuse_pairs(model.spec, examples)
        predictions = []
        for index, (text,) in enumerate(examples):
            try:
                predictions.append({"neighbours": self._space(model).neighbours(composed(text))})
            except NlmError as error:
                raise BadText(index, text, f"has no neighbours: {error}") from None
        return predictions

    def evaluate_file(self, model: LoadedModel, source: Source) -> dict[str, Any]:
        return self._space(model).scores(announced(read_word_set(source, model.config.data)))

    def format_prediction(self, texts: Texts, prediction: Prediction) -> str:
        near = "  ".join(f"{n['word']} {n['score']:.2f}" for n in prediction["neighbours"])
        return f"{excerpts(texts)}: {near}"


TASK = WordEmbedding()
