"""ELMo's forward and backward language models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn, Self

from jaxtyping import Array, Float, PRNGKeyArray

from nlm_jax import hub
from nlm_jax.config.architecture import BiLMConfig, NetworkConfig
from nlm_jax.config.run import RunConfig, Source, TrainConfig
from nlm_jax.config.stored import ResumeState
from nlm_jax.data.layouts.corpus import Corpus, tokenised_lines
from nlm_jax.data.layouts.inputs import Texts
from nlm_jax.errors import NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.models import next_token_loss
from nlm_jax.runtime.sharding import AnyMesh
from nlm_jax.tasks.corpora import Corpora, CorpusTask, MixedData
from nlm_jax.tasks.lm.windows import Windows, cut, window_data, window_defaults, window_results
from nlm_jax.tasks.next_token import NEXT_TOKEN_SETTINGS, ready_to_train
from nlm_jax.tasks.task import Defaults, EvalResults, LoadedModel, announced
from nlm_jax.training.interface import Batch


@dataclass(frozen=True)
class BidirectionalLM(CorpusTask):
    name: ClassVar = "bilm"
    network: ClassVar = BiLMConfig
    default_model: ClassVar = "elmo-tiny"
    settings: ClassVar = (*NEXT_TOKEN_SETTINGS, "data.weights")

    smoothing: float = 0.0

    def prepare(self, config: RunConfig, resume: ResumeState) -> MixedData:
        corpora = Corpora(self, config, resume)
        spec, length = ready_to_train(corpora.base_model("both"), config)
        sources = [_lines(*part, spec, length) for part in corpora.trained_on]
        held_out = [_lines(*part, spec, length) for part in corpora.held_out]
        return window_data(corpora, spec, sources, held_out, length)

    def defaults(self, data: MixedData, config: RunConfig) -> Defaults:
        scale = 0.5 if data.spec.is_trained else 2.0
        return window_defaults(data, lr=scale / max(data.spec.network.width, 256))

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

    def results(self, model: LoadedModel, data: MixedData, examples: int) -> EvalResults:
        return window_results(model, data, examples)

    def predict(self, model: LoadedModel, examples: Sequence[Texts]) -> NoReturn:
        name = model.spec.name
        raise NlmError(
            f"{name} gives vectors, and has no head to predict with.\n"
            f"Use nlm embed, or train a head: nlm train classify --model {name} --data FILE"
        )

    def evaluate_file(self, model: LoadedModel, source: Source) -> dict[str, Any]:
        corpus = announced(self.read(source, model.config.data, model.spec.columns))
        windows = _lines(corpus, corpus.whole, model.spec, model.max_length())
        return windows.metrics(model) | {"tokens": windows.scored_tokens}


def _lines(corpus: Corpus, span: range, spec: ModelSpec, max_length: int) -> Windows:
    """Tokenise each line between a start and an end token, and cut a long one into windows."""
    return Windows([cut(tokenised_lines(corpus, span, spec.tokenizer, framed=True), max_length)])


TASK = BidirectionalLM()
