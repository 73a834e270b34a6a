"""The settings of a run. None means "work it out"; docs/commands.md explains each key."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from nlm_jax.config.architecture import Precision


@dataclass(frozen=True)
class Between:
    """The values that a number may take: low <= value < high."""

    low: float
    high: float
    wording: str


Count = Annotated[int, Between(1, 2**31, "a whole number from 1 up")]
Natural = Annotated[int, Between(0, 2**31, "a whole number from 0 up")]
Share = Annotated[float, Between(0, 1, "a number from 0 to under 1")]
Positive = Annotated[float, Between(1e-300, float("inf"), "a number above 0")]
NonNegative = Annotated[float, Between(0, float("inf"), "a number from 0 up")]


@dataclass(frozen=True)
class ModelConfig:
    name: str | None = None
    dropout: Share | None = None
    attention_dropout: Share | None = None


@dataclass(frozen=True)
class DataConfig:
    train: str | None = None
    eval: str | None = None
    text: tuple[str, ...] = ()
    label: str | None = None
    max_length: Count | None = None
    eval_share: Share = 0.1
    skip_bad_rows: bool = False
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    quoted: bool | None = None
    decimal: Literal["point", "comma"] | None = None


@dataclass(frozen=True)
class TrainConfig:
    epochs: Positive | None = None
    steps: Count | None = None
    batch_size: Count | None = None
    seed: Natural = 0
    precision: Precision | None = None
    accumulate: Count | None = None
    class_weights: Literal["none", "balanced"] | dict[str, Positive] = "none"
    metric: str | None = None
    patience: Natural = 5
    eval_every: Count | None = None
    log_every: Count | None = None
    checkpoint_every: Count = 500


@dataclass(frozen=True)
class OptimConfig:
    lr: Positive | None = None
    warmup: Share = 0.1
    weight_decay: NonNegative = 0.01
    clip: Positive = 1.0


@dataclass(frozen=True)
class MeshConfig:
    data: Count | None = None


@dataclass(frozen=True)
class RunConfig:
    task: str
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)
