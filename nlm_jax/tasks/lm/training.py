"""A run on windows of text, for a decoder or for ELMo: its data, its defaults and its scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.config.stored import ResumeState
from nlm_jax.data.batching.packing import Shape
from nlm_jax.errors import NlmError
from nlm_jax.hub import ModelSpec
from nlm_jax.models.cost import training_flops
from nlm_jax.tasks.corpora import Corpora
from nlm_jax.tasks.lm.windows import METRICS, Windows, joined, metrics, nothing_in, unigram_loss
from nlm_jax.tasks.mixture import Mixture
from nlm_jax.tasks.next_token import cost, mean_loss, warn_of_unknowns, work_of
from nlm_jax.tasks.task import (
    NOTHING_HELD_OUT,
    Defaults,
    EvalResults,
    LoadedModel,
    Metrics,
    Task,
    TrainingData,
)


@dataclass(frozen=True)
class HeldOut:
    """The held-out windows of each source."""

    sources: Sequence[Windows]
    mixture: Mixture

    @cached_property
    def _tokens(self) -> list[int]:
        return [windows.scored_tokens() for windows in self.sources]

    def scores(self, loss: Callable[[Windows], float]) -> Metrics:
        """Combine the losses of those sources that have a token to score."""
        each = zip(self.sources, self._tokens, strict=True)
        scores = [metrics(loss(windows)) if tokens else {} for windows, tokens in each]
        return self.mixture.combined(scores, self._tokens)


@dataclass(frozen=True, kw_only=True)
class WindowData(TrainingData):
    sources: Sequence[Windows]  # which `train` joins
    mixture: Mixture


def window_data(
    task: Task,
    spec: ModelSpec,
    corpora: Corpora,
    sources: Sequence[Windows],
    held_out: Sequence[Windows],
    max_length: int,
    config: RunConfig,
    resume: ResumeState,
    loss_on: str = "all",
) -> WindowData:
    """Mix the windows of the sources, and describe them."""
    for (corpus, _), windows in zip(corpora.trained_on, sources, strict=True):
        if not windows.sizes.size:
            raise NlmError(nothing_in(corpus, "learn from"))
    mixture = Mixture(corpora, [windows.sizes for windows in sources], config, resume)
    train = joined(sources)
    warn_of_unknowns(spec, [cut.file for cut in train.cuts])

    def line(name: str, sizes: np.ndarray) -> str:
        return (
            f"{name} on {sizes.sum():,} tokens, in {len(sizes):,} window(s) of up to {max_length}"
        )

    notes = [line("Training", train.sizes), *mixture.describe()]
    if loss_on == "assistant":
        notes.append("  The loss is on the assistant's tokens.")
    unseen = joined(held_out).sizes
    notes.append(line("Evaluation", unseen) if unseen.size else NOTHING_HELD_OUT)
    order = partial(mixture.order, earlier_runs=len(spec.history))
    return WindowData(
        task=task,
        spec=spec,
        max_length=max_length,
        train=train,
        held_out=HeldOut(held_out, mixture) if unseen.size else None,
        metric_names=METRICS,
        work=work_of(spec.network, mixture.mean_size),
        fingerprints=corpora.fingerprints,
        details={"task": task.name, "text": corpora.columns.text, "max_length": max_length},
        notes=notes,
        mixed_order=order if mixture.is_mixed else None,
        step_flops=_step_flops,
        sources=sources,
        mixture=mixture,
    )


def window_defaults(data: WindowData, lr: float) -> Defaults:
    """Choose a batch of a usual number of tokens, and the length of the run."""
    tokens = 1024 if data.spec.is_trained else 2048
    windows = max(4, round(tokens / data.mixture.mean_size))
    settings: dict[str, Any] = {
        "train.batch_size": min(windows, len(data.train.sizes)),
        "train.label_smoothing": 0.0,
        "train.patience": 0,
        "optim.beta2": 0.99,
        "optim.lr": lr,
    }
    if data.spec.is_trained:
        return Defaults(settings, fewest_steps=100, epochs=(1, 5))
    return Defaults(settings, fewest_steps=1000, epochs=(1, 100))


def window_results(model: LoadedModel, data: WindowData, examples: int) -> EvalResults:
    """Score the saved model on the held-out windows, beside a unigram model."""
    spent = cost(model.module, data.work, examples)
    spent |= data.mixture.results(data.order(model.config), examples)
    if not (scores := data.held_out and data.held_out.scores(partial(mean_loss, model))):
        return EvalResults(spent, {})
    size = max(data.spec.tokenizer.vocab_size, data.spec.network.vocab_size)
    counts = data.mixture.token_counts([windows.counts(size) for windows in data.sources])
    baseline = data.held_out.scores(partial(unigram_loss, counts))
    guess = "ignores the context, and goes by how common each token is in training"
    return EvalResults(scores | {"baseline": baseline} | spent, {"baseline": guess})


def _step_flops(network: NetworkConfig, shape: Shape) -> float:
    return shape.rows * training_flops(network, shape.length)
