"""ELMo's forward and backward language models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NoReturn, Self

from jaxtyping import Array, Float, PRNGKeyArray

from nlm_jax import hub
from nlm_jax.config.architecture import BiLMConfig, NetworkConfig
from nlm_jax.config.run import DataConfig, RunConfig, Source, TrainConfig
from nlm_jax.config.stored import ResumeState
from nlm_jax.data.layouts.columns import Columns
from nlm_jax.data.layouts.corpus import Corpus, read_corpus, tokenised_lines
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.errors import NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.models import next_token_loss
from nlm_jax.runtime.sharding import AnyMesh
from nlm_jax.tasks import next_token
from nlm_jax.tasks.base_model import base_model
from nlm_jax.tasks.corpora import Part, corpus_summary, read_corpora
from nlm_jax.tasks.lm import training
from nlm_jax.tasks.lm.training import HeldOut, WindowData
from nlm_jax.tasks.lm.windows import Windows, cut, metrics
from nlm_jax.tasks.task import Defaults, EvalResults, LoadedModel, Metrics, Summary, Task, announced
from nlm_jax.training.interface import Batch


@dataclass(frozen=True)
class BidirectionalLM(Task):
    name: ClassVar = "bilm"
    network: ClassVar = BiLMConfig
    default_model: ClassVar = "elmo-tiny"
    settings: ClassVar = (*next_token.NEXT_TOKEN_SETTINGS, "data.weights")

    smoothing: float = 0.0

    def read(self, source: Source, options: DataConfig, usual: Columns | None = None) -> Corpus:
        return read_corpus(source, options, usual)

    def summary(self, reading: Corpus) -> Summary:
        return corpus_summary(reading)

    def encode(self, part: Part, spec: ModelSpec, max_length: int) -> Windows:
        """Tokenise each line between a start and an end token, and cut a long one into windows."""
        return Windows([cut(tokenised_lines(*part, spec.tokenizer, framed=True), max_length)])

    def prepare(self, config: RunConfig, resume: ResumeState) -> WindowData:
        corpora = read_corpora(self, config.data)
        spec = base_model(self, config, corpora.texts(), "both", resume)
        length = next_token.training_length(spec, config)
        spec = next_token.ready_to_train(spec, config)
        sources = [self.encode(part, spec, length) for part in corpora.trained_on]
        held_out = [self.encode(part, spec, length) for part in corpora.held_out]
        return training.window_data(self, spec, corpora, sources, held_out, length, config, resume)

    def defaults(self, data: WindowData, config: RunConfig) -> Defaults:
        scale = 0.5 if data.spec.is_trained else 2.0
        return training.window_defaults(data, lr=scale / max(data.spec.network.width, 256))

    def for_run(self, config: RunConfig) -> Self:
        return replace(self, smoothing=config.train.label_smoothing or 0.0)

    def build(self, spec: ModelSpec, network: NetworkConfig, mesh: AnyMesh, seed: int = 0) -> Any:
        return hub.build_generator(spec, network, mesh, seed)

    def loss(
        self, module: Any, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        return next_token_loss(module, batch, key, self.smoothing)

    def logit_share(self, config: TrainConfig) -> float:
        return 1.0

    def evaluate(self, model: LoadedModel, rows: HeldOut) -> Metrics:
        return rows.scores(partial(next_token.mean_loss, model))

    def results(self, model: LoadedModel, data: WindowData, examples: int) -> EvalResults:
        return training.window_results(model, data, examples)

    def predict(self, model: LoadedModel, examples: Sequence[Texts]) -> NoReturn:
        name = model.spec.name
        raise NlmError(
            f"{name} gives vectors, and has no head to predict with.\n"
            f"Use nlm embed, or train a head: nlm train classify --model {name} --data FILE"
        )

    def evaluate_file(self, model: LoadedModel, source: Source) -> dict[str, Any]:
        corpus = announced(self.read(source, model.config.data, model.spec.columns))
        windows = self.encode(Part(corpus, corpus.whole), model.spec, model.max_length())
        return metrics(next_token.mean_loss(model, windows)) | {"tokens": windows.scored_tokens()}


TASK = BidirectionalLM()
