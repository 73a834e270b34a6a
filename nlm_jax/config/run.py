"""The settings of a run. None means "work it out"; docs/commands.md explains each key."""

import re
from dataclasses import dataclass, field, fields
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, get_args

from pydantic import AfterValidator, Field

from nlm_jax.config.architecture import (
    REPLACEABLE,
    Kernel,
    NetworkConfig,
    Precision,
    Rematerialize,
    Seq2SeqConfig,
    TransformerConfig,
)

EVAL_SHARE = 0.1  # of the data, where some is held out
PATIENCE = 5  # evaluations
FOLDS = 5  # of cross-validation
Source = str | tuple[str, ...]  # a file or a glob; or several, which are parallel or mixed
SwitchOrNames = bool | tuple[str, ...]
Count = Annotated[int, Field(ge=1, lt=2**31, description="a whole number from 1 up")]
Natural = Annotated[int, Field(ge=0, lt=2**31, description="a whole number from 0 up")]
Whole = Annotated[int, Field(ge=-(2**31), lt=2**31, description="a whole number")]
Folds = Annotated[int, Field(ge=0, le=FOLDS, description=f"a whole number from 0 to {FOLDS}")]
Share = Annotated[float, Field(ge=0, lt=1, description="a number from 0 to under 1")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False, description="a number above 0")]
Probability = Annotated[float, Field(gt=0, le=1, description="a number above 0, up to 1")]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False, description="a number from 0 up")]
Weights = Annotated[
    tuple[NonNegative, ...] | dict[str, NonNegative],
    Field(description="a number from 0 up for each source, as in [0.7, 0.3]"),
]
Descriptions = Annotated[dict[str, str], Field(description="a dict from each class to a text")]
LoraTarget = Literal["query", "key", "value", "output", "gate", "up", "down", "all"]


def _text_encoding(name: str) -> str:
    try:
        b"\0".decode(name, "ignore")
    except LookupError:
        raise ValueError(name) from None
    return name


Encoding = Annotated[
    str, Field(description="an encoding, such as utf-8 or cp1250"), AfterValidator(_text_encoding)
]


def _regular_expression(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error:
        raise ValueError(pattern) from None
    return pattern


Pattern = Annotated[
    str, Field(description="a regular expression"), AfterValidator(_regular_expression)
]

Factors = Annotated[
    dict[Pattern, NonNegative],
    Field(description='a table from regular expressions to numbers, such as {"head" = 10}'),
]


# The fields of the network configs that a setting can change in a preset.
_SHAPE = """
    layers width heads key_value_heads window layer_types feed_forward_width activation gated norm
    norm_first positions max_positions rotary_base local_rotary_base relative_buckets
    relative_distance head_width biases scale_scores norm_epsilon embedding_norm token_types
    scale_embeddings tied_output scale_output output_bias attention_output_bias score_width qk_norm
    experts experts_per_token normalize_routing norm_bias output_norms first_attention_norm
    embedding_width absolute_positions decoder_layers decoder_heads decoder_feed_forward_width
    decoder_embeddings parallel_residual rotary_share logit_cap zero_projections
    cell bidirectional attention score
"""


def _with_shape_fields(section: type) -> type:
    """Add an optional field for each name in `_SHAPE`, typed as in its network's config."""
    kinds = {own.name: own.type for own in fields(Seq2SeqConfig) + fields(TransformerConfig)}
    kinds |= {"token_types": Natural, "norm_epsilon": Share, "layer_types": tuple[str, ...]}
    bounded: dict[Any, Any] = {int: Count, float: Positive}
    for name in _SHAPE.split():
        kind = get_args(kinds[name])[0] if isinstance(kinds[name], UnionType) else kinds[name]
        section.__annotations__[name] = bounded.get(kind, kind) | None
        setattr(section, name, None)
    return section


@dataclass(frozen=True)
@_with_shape_fields
class ModelConfig:
    name: str | None = None
    dropout: Share | None = None
    attention_dropout: Share | None = None
    balancing_weight: NonNegative | None = None
    z_loss: NonNegative | None = None

    if TYPE_CHECKING:  # A type checker cannot see the fields that the decorator adds.

        def __getattr__(self, name: str) -> Any: ...


@dataclass(frozen=True)
class TokenizerConfig:
    name: str | None = None
    vocab_size: Count | None = None
    min_count: Count | None = None
    lowercase: bool | None = None


@dataclass(frozen=True)
class DataConfig:
    train: Source | None = None
    eval: Source | None = None
    weights: Weights | None = None
    text: tuple[str, ...] = ()
    label: str | None = None
    group: str | None = None
    label_columns: tuple[str, ...] = ()
    label_separator: str | None = None
    exact_labels: bool = False
    descriptions: str | Descriptions | None = None
    keep_totals: bool = False
    max_length: Count | None = None
    prefix: str | None = None
    windows: bool | None = None
    truncation_side: Literal["left", "right"] | None = None
    eval_share: Share | None = None
    skip_bad_rows: bool = False
    encoding: Encoding | None = None
    sheet: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    quoted: bool | None = None
    decimal: Literal["point", "comma"] | None = None
    offsets: Literal["characters", "utf-16"] | None = None

    @property
    def held_out_share(self) -> float:
        """Of the training data. With a file to evaluate on, that is none."""
        if self.eval is not None:
            return 0
        return EVAL_SHARE if self.eval_share is None else self.eval_share


@dataclass(frozen=True)
class TrainConfig:
    recipe: Literal["adaptive", "plain"] | None = None
    epochs: Positive | None = None
    steps: Count | None = None
    batch_size: Count | None = None
    batch_tokens: Count | None = None
    seed: Natural = 0
    precision: Precision | None = None
    export_dtype: Precision = "float32"
    accumulate: Count | None = None
    attention_kernel: Kernel | None = None
    rematerialize: Rematerialize | None = None
    class_weights: Literal["none", "rare", "balanced"] | dict[str, Positive] | None = None
    label_names: bool | None = None
    try_encoders: SwitchOrNames = False
    distill_from: str | None = None  # the teacher
    freeze: bool = False
    freeze_embeddings: bool | None = None
    freeze_layers: Natural = 0
    lora_rank: Count | None = None
    lora_alpha: Positive | None = None
    lora_targets: tuple[LoraTarget, ...] | None = None
    label_smoothing: Share | None = None
    loss_on: Literal["assistant", "all"] | None = None
    mask_share: Probability = 0.15
    whole_words: bool = False
    next_sentence: bool | None = None
    negatives: Count = 5
    subsample: Share = 1e-3
    metric: str | None = None
    keep_best: bool | None = None
    patience: Natural | None = None
    folds: Folds | None = None
    eval_every: Count | None = None
    log_every: Count | None = None
    checkpoint_every: Count = 500
    keep_every: Count | None = None
    watch_every: Count | None = None
    branch: str | None = None  # RUN@STEP
    round_shapes: bool = False
    deterministic: bool = False
    profile: bool = False


@dataclass(frozen=True)
class OptimConfig:
    name: Literal["adamw", "muon", "normuon", "lion", "adafactor", "sgd"] = "adamw"
    lr: Positive | None = None
    schedule: Literal["linear", "cosine", "constant", "wsd", "inverse_sqrt"] = "linear"
    warmup: Share = 0.1
    warmup_steps: Natural | None = None
    cooldown_steps: Count | None = None
    schedule_steps: Count | None = None
    beta1: Share = 0.9
    beta2: Share | None = None
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.01
    clip: Positive = 1.0
    ema: Share | None = None
    muon_on: Pattern | None = None
    layer_decay: Probability = 1.0
    lr_factors: Factors | None = None


@dataclass(frozen=True)
class DecodeConfig:
    max_new_tokens: Count | None = None
    beams: Count = 1
    length_penalty: NonNegative = 1.0
    temperature: NonNegative | None = None
    top_k: Count | None = None
    top_p: Probability | None = None
    seed: Natural | None = None
    chat: bool | None = None
    system: str | None = None
    max_answer_tokens: Count = 30
    alignments: bool = False
    explain: bool = False
    min_confidence: Probability | None = None
    max_novelty: Probability | None = None
    labels: tuple[str, ...] = ()  # These three are for zero-shot classification.
    hypothesis: str | None = None
    multi_label: bool = False


@dataclass(frozen=True)
class EmbedConfig:
    layer: Whole = -1
    pooling: Literal["mean", "max", "first", "last", "none"] | None = None
    normalize: bool | None = None


@dataclass(frozen=True)
class EvalConfig:
    lowercase: bool = False
    tokenize: Literal["13a", "intl", "zh", "char", "none"] | None = None
    shots: Natural = 0
    shots_from: str | None = None
    seed: Natural = 0  # of the choice of shots


@dataclass(frozen=True)
class MeshConfig:
    data: Count | None = None
    fsdp: Count = 1
    tensor: Count = 1


class Overrides(NamedTuple):
    """What a user plugs in from Python. Only its names are stored."""

    task: Any = None
    attention: type | None = None
    feed_forward: type | None = None
    norm: type | None = None
    optimizer: Any = None
    network: NetworkConfig | None = None  # in place of a preset
    module: Any = None  # in place of a model's name
    tokenizer: Any = None
    loss: Any = None

    @property
    def replacements(self) -> dict[str, type]:
        return {part: kind for part in REPLACEABLE if (kind := getattr(self, part))}

    def of_the_model(self) -> dict[str, Any]:
        """Return the parts that `load` needs again."""
        return {"task": self.task} | self.replacements

    def names(self) -> dict[str, str | None]:
        return {
            "task": None if self.task is None else type(self.task).__name__,
            "optimizer": None if self.optimizer is None else "optax",
            "loss": None if self.loss is None else getattr(self.loss, "__name__", "callable"),
        } | {part: kind.__name__ for part, kind in self.replacements.items()}


NO_OVERRIDES = Overrides()


@dataclass(frozen=True)
class RunConfig:
    task: str
    model: ModelConfig = field(default_factory=ModelConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    decode: DecodeConfig = field(default_factory=DecodeConfig)
    embed: EmbedConfig = field(default_factory=EmbedConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)
    code: Overrides = NO_OVERRIDES
    # The keys that have been set, even to their defaults. A branch inherits the others.
    given: frozenset[str] = field(default=frozenset(), compare=False)

    @property
    def is_open_ended(self) -> bool:
        """Whether its early steps are the same however many follow, so that it can be extended."""
        return bool(self.code.optimizer) or self.optim.schedule not in ("linear", "cosine")
