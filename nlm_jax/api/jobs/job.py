"""What `train` needs of a task."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from jax.sharding import Mesh

from nlm_jax import console
from nlm_jax.config.architecture import NetworkConfig
from nlm_jax.config.run import RunConfig, TrainConfig
from nlm_jax.data.corpus import Corpus, read_corpus
from nlm_jax.data.order import EvenOrder, Order, TokenOrder
from nlm_jax.data.packing import Lengths
from nlm_jax.data.reading import Reading
from nlm_jax.hub.blueprint import Blueprint
from nlm_jax.sharding import AnyMesh
from nlm_jax.training.tracking import Work

NOTHING_HELD_OUT = "Nothing is held out, so the last model is kept, without a score."
ReadingType = TypeVar("ReadingType", bound=Reading)


class Advice(NamedTuple):
    """What suits a task, its model and its data, where the user has not said."""

    settings: dict[str, Any]
    fewest_steps: int
    epochs: tuple[int, int]  # the usual number, and the most that are spent on reaching those steps


class Findings(NamedTuple):
    results: dict[str, Any]
    for_report: dict[str, Any]
    warnings: Sequence[str] = ()


class Part(NamedTuple):
    corpus: Corpus
    span: range  # of its characters


class Job(Protocol):
    start: Blueprint
    max_length: int
    metric_names: Sequence[str]
    fingerprints: dict[str, str | None]  # of what each of these keys pointed to

    def describe(self) -> list[str]: ...

    def advice(self, config: RunConfig) -> Advice: ...

    def order(self, config: RunConfig) -> Order: ...

    def activation_bytes(self) -> float:
        """Roughly what an average example leaves for the backward pass."""

    def work(self) -> Work: ...

    def set_up(self, config: RunConfig, mesh: AnyMesh) -> tuple[Any, Any]:
        """The model and the task that the trainer takes, from a resolved config."""

    def save(self, path: Path, model: Any, task: Any) -> None: ...

    def score(self, config: RunConfig, saved: Any, mesh: Mesh, examples: int) -> Findings:
        """Of the saved model, which has been trained on so many examples."""


def announced(reading: ReadingType) -> ReadingType:
    console.say(reading.describe())
    return reading


def read_corpora(config: RunConfig) -> tuple[Part, Part, dict[str, str | None]]:
    """The text to train on, the text to score on, and their fingerprints."""
    data, chats = config.data, config.task == "lm"
    corpus = announced(read_corpus(data.train or "", data, chats=chats))
    trained_on, held_out = corpus.split(data.held_out_share)
    fingerprints = {"data.train": corpus.fingerprint, "data.eval": None}
    if data.eval is None:
        return Part(corpus, trained_on), Part(corpus, held_out), fingerprints
    other = announced(read_corpus(data.eval, data, corpus.columns, chats=chats))
    fingerprints["data.eval"] = other.fingerprint
    return Part(corpus, trained_on), Part(other, range(other.characters)), fingerprints


def order_for(sizes: Lengths, train: TrainConfig) -> Order:
    if train.batch_tokens:
        return TokenOrder(sizes, train.batch_tokens, train.seed)
    return EvenOrder(sizes, train.batch_size or 0, train.seed)


def describe_new(layers: Sequence[str]) -> list[str]:
    parts = ["the masked-token head"] if "word_head" in layers else []
    if own := [name.removeprefix("head.") for name in layers if name != "word_head"]:
        parts.append(f"the head's {' and '.join(own)} layer")
    return [f"New, with random weights: {', and '.join(parts)}."] if parts else []


def training_config(start: Blueprint, config: RunConfig) -> NetworkConfig:
    dropout, attention_dropout = config.model.dropout, config.model.attention_dropout
    # A preset has no dropout of attention weights, unless that is asked for by name.
    if attention_dropout is None and start.is_trained:
        attention_dropout = dropout
    return start.network_config(
        dropout=dropout,
        attention_dropout=attention_dropout,
        precision=config.train.precision,
        rematerialize=config.train.rematerialize,
        attention_kernel=config.train.attention_kernel,
    )
