"""What the tasks that predict each next token share: checks, the loss, costs and writing."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from nlm_jax import console, hub
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import DataConfig, RunConfig, TrainConfig
from nlm_jax.data.batching.token_cache import TokenFile
from nlm_jax.data.layouts.conversations import with_requests
from nlm_jax.data.layouts.inputs import InputLayout, Texts
from nlm_jax.data.reading import Table
from nlm_jax.decoding.generate import Strategy, Tokens
from nlm_jax.decoding.uncached import check_causal
from nlm_jax.errors import BadText, excerpts
from nlm_jax.hub import ModelSpec
from nlm_jax.inference.forward import summed
from nlm_jax.inference.scoring import (
    Scored,
    advice_on_length,
    check_reads_no_future,
    log_probabilities,
    scoring_batches,
)
from nlm_jax.inference.text_generator import TextGenerator
from nlm_jax.models import next_token_loss
from nlm_jax.models.cost import training_flops
from nlm_jax.parameters import count_parameters
from nlm_jax.runtime.sharding import AnyMesh
from nlm_jax.tasks.batches import Rows
from nlm_jax.tasks.task import COMMON_SETTINGS, LoadedModel, Prediction, Task, refuse_pairs
from nlm_jax.training.interface import Batch, Work

FINE_TUNING_LENGTH = 256
NEXT_TOKEN_SETTINGS = (
    *COMMON_SETTINGS,
    "train.batch_tokens",
    "train.label_smoothing",
    "model.z_loss",
)


class PromptRows(InputLayout):
    """A prompt may be in several fields, as an instruction and its input are."""

    def tables(self, source: str, config: DataConfig, headings: set[str]) -> Iterable[Table]:
        return map(with_requests, super().tables(source, config, headings))


@dataclass(frozen=True)
class WritingTask(Task):
    """The base of the tasks that write text, which differ in the tokens that a model is given."""

    inference_settings: ClassVar[tuple[str, ...]] = ("decode.",)

    smoothing: float = 0.0

    @abstractmethod
    def prompt_tokens(self, model: LoadedModel, text: str) -> Tokens:
        """Tokenise a prompt or a source."""

    @abstractmethod
    def scored_tokens(self, model: LoadedModel, prompt: Any, continuation: str) -> Scored:
        """Tokenise a continuation to score, and what the model reads before it."""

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

    def generator(self, model: LoadedModel) -> TextGenerator:
        ratio = model.spec.details.get("length_ratio", 1.0)
        return TextGenerator(model.spec, model.module, most_positions(model), ratio, True)

    def predict(self, model: LoadedModel, examples: Sequence[Texts]) -> list[Prediction]:
        refuse_pairs(model.spec, examples)
        texts = [text for (text,) in examples]
        return self.generator(model).predict(self.prompts(model, texts), model.config.decode)

    def stream(self, model: LoadedModel, text: str) -> Iterator[str]:
        (prompt,) = self.prompts(model, [text])
        yield from self.generator(model).stream(prompt, model.config.decode)

    def score(
        self, model: LoadedModel, pairs: Sequence[tuple[Any, str]]
    ) -> Float[np.ndarray, " pairs"]:
        positions = most_positions(model)
        examples = [self.scored_tokens(model, *pair) for pair in pairs]
        return log_probabilities(model.spec, model.module, model.mesh, examples, positions)

    def warm_up(self, model: LoadedModel) -> None:
        self.generator(model).warm_up(model.config.decode)

    def format_predictions(
        self, examples: Sequence[Texts], predictions: Sequence[Prediction]
    ) -> Iterator[str]:
        """Show each new text. Where any has several lines, each gets its prompt as a heading."""
        has_headings = any("\n" in prediction["text"] for prediction in predictions)
        for texts, prediction in zip(examples, predictions, strict=True):
            heading = f"==> {excerpts(texts)}\n" if has_headings else ""
            yield heading + prediction["text"]
            if alignment := prediction.get("alignment"):
                yield _strongest_links(**alignment)

    def prompts(self, model: LoadedModel, texts: Sequence[str]) -> list[Tokens]:
        """Tokenise these texts, but refuse any that are empty or too long."""
        spec, _, _, config = model
        prompts = [self.prompt_tokens(model, text) for text in texts]
        positions = most_positions(model)
        for index, (text, prompt) in enumerate(zip(texts, prompts, strict=True)):
            if not prompt:
                raise BadText(index, text, "is empty.\nGive the model something to go on from.")
            if len(prompt) > positions == config.data.max_length:
                problem = f"has {len(prompt):,} tokens, but data.max_length is {positions:,}."
                raise BadText(index, text, f"{problem}\nShorten it, or raise that.")
            if len(prompt) > positions:
                problem = f"has {len(prompt):,} tokens, but {spec.name} reads {positions:,}"
                raise BadText(index, text, f"{problem} positions.\n{advice_on_length(spec)}")
            spec.check_id(max(prompt))
        unknown = spec.tokenizer.unknown_id
        if unknown not in spec.end_ids:
            count = sum(unknown in prompt for prompt in prompts)
            console.warn_of(count, "text(s) hold something that is not in the vocabulary.")
        return prompts


def _strongest_links(source: list[str], target: list[str], weights: list[list[float]]) -> str:
    rows = zip(target, weights, strict=True)
    return "\n".join(f"  {new:<16} {source[w.index(max(w))]} {max(w):.0%}" for new, w in rows)


def most_positions(model: LoadedModel) -> int:
    """Return how many tokens a trained model may read: as stated, or as many as it knows."""
    trained = max(model.spec.details.get("max_length", 0), model.spec.network.max_positions)
    positions = model.config.data.max_length or trained
    model.spec.check_length(positions)
    return positions


def ready_to_train(spec: ModelSpec, config: RunConfig) -> tuple[ModelSpec, int]:
    """Return a model that stops where it is taught to, and the most tokens of an example.

    What would fail only after training is refused here.
    """
    usual = spec.network.max_positions
    if spec.is_trained:
        usual = spec.details.get("max_length", min(usual, FINE_TUNING_LENGTH))
    length = config.data.max_length or usual
    spec.check_length(length)
    if config.code.module is None:
        check_causal(spec.network)
    elif spec.config.family == "decoder":
        check_reads_no_future(config.code.module, spec.network)
    if spec.end_ids and spec.end_ids[0] not in spec.stop_ids:
        spec = spec.with_stop_ids([spec.end_ids[0], *spec.stop_ids])
    Strategy.of(config.decode, [], 0, spec.constraints)
    return spec, length


def warn_of_unknowns(spec: ModelSpec, files: Sequence[TokenFile]) -> None:
    """Say how much of the training text the tokenizer has no token for."""
    tokenizer = spec.tokenizer
    if tokenizer.unknown_id is None or tokenizer.unknown_id in spec.end_ids:
        return
    size = max(tokenizer.vocab_size, spec.network.vocab_size)
    counts = np.sum([file.counts(size) for file in files], axis=0)
    if unknown := counts[tokenizer.unknown_id]:
        console.warn(
            f"{unknown:,.0f} tokens ({unknown / counts.sum():.2%}) are not in the vocabulary. "
            "The model can neither tell them apart nor write them."
        )


def work_of(network: NetworkConfig, tokens: float, source_tokens: float = 0) -> Work:
    """Return the work of an average example. The FLOPs of a user's module are not known."""
    if network.is_generic:
        return Work(source_tokens + tokens, None)
    return Work(source_tokens + tokens, training_flops(network, tokens, source_tokens))


def cost(module: Any, work: Work, examples: int) -> dict[str, float]:
    """Return the module's size and, where they are known, the FLOPs of its training."""
    flops = {} if work.flops is None else {"flops": examples * work.flops}
    return {"parameters": count_parameters(module), **flops}


def mean_loss(model: LoadedModel, rows: Rows) -> float:
    """Return the mean cross-entropy of a token, in nats and without smoothing."""
    places = scoring_batches(model.spec, model.module, rows.sizes, model.mesh)
    batches = (rows.fill(placement, length) for placement, length in places)
    loss, weight = summed(model.module, model.mesh, next_token_loss, batches)
    return float(loss / weight)
