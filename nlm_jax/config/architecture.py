"""The shape of a model. Every Transformer is a setting of the fields of TransformerConfig."""

from dataclasses import dataclass, fields, replace
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin

from nlm_jax.errors import NlmError, suggestion

Activation = Literal["gelu", "gelu_tanh", "relu", "relu2", "silu", "tanh"]
Cell = Literal["plain", "gru", "lstm"]
Family = Literal["encoder", "decoder", "encoder-decoder"]
# "mean_block" is the mean in the form that one more block computes: see models.classifier.
Pooling = Literal["first", "last", "mean", "mean_block"]
Kernel = Literal["blockwise", "cudnn", "cudnn-masked", "splash"]
LayerType = Literal["local", "global"]
NormKind = Literal["layer", "rms"]
PositionKind = Literal[
    "learned", "sinusoidal", "sinusoidal_halves", "rotary", "relative", "disentangled", "none"
]
Precision = Literal["float32", "bfloat16"]
Rematerialize = bool | Literal["cheap"]
IGNORED = -100  # the label of a token that adds nothing to the loss
# The fields that say how a run computes, and not what a model is.
OF_TRAINING = ("precision", "rematerialize", "attention_kernel")  # each is a `train` setting too
OF_A_RUN = (*OF_TRAINING, "packed", "most_texts", "matrix_dtype")
# These say how a model starts and what it is trained toward, and not what it computes.
OF_LEARNING = ("zero_projections", "z_loss")
REPLACEABLE = ("attention", "feed_forward", "norm")
# Far above any published model's. Even a larger one's abstract arrays could fill the memory.
LARGEST = {"layers": 2**10, "decoder_layers": 2**10, "heads": 2**12, "vocab_size": 2**25}
LARGEST |= {"decoder_heads": 2**12, "experts": 2**12}
LARGEST |= dict.fromkeys(("width", "head_width", "feed_forward_width"), 2**20)
LARGEST |= dict.fromkeys(("embedding_width", "decoder_feed_forward_width"), 2**20)
LARGEST |= dict.fromkeys(("token_types", "relative_buckets", "relative_distance"), 2**20)
LARGEST |= dict.fromkeys(("max_positions", "position_offset", "window", "start_id"), 2**31 - 1)
AttentionStyle = Literal["none", "bahdanau", "luong"]
Score = Literal["cosine", "additive", "location", "general", "dot", "scaled_dot"]


class Unstated(float):
    """A rate of attention dropout that nobody has set, and that so follows `dropout`."""

    __slots__ = ()


UNSTATED = Unstated(0.1)


def check_choices(config: Any) -> None:
    """Refuse a value that its field does not list, such as a misspelt kind of norm."""
    kind: Any = type(config)
    for name, choices in _choices(kind).items():
        if (value := getattr(config, name)) not in choices:
            known = [choice for choice in choices if isinstance(choice, str)]
            advice = suggestion(str(value), known) if known else "Give True or False."
            raise NlmError(f"{name} is {value!r}. {advice}")


@cache
def _choices(kind: Any) -> dict[str, list[Any]]:
    def of(annotation: Any) -> list[Any]:
        if get_origin(annotation) in (Union, UnionType):
            parts = list(map(of, get_args(annotation)))
            return [choice for part in parts for choice in part] if all(parts) else []
        if get_origin(annotation) is Literal:
            return list(get_args(annotation))
        return [True, False] if annotation is bool else [None] if annotation is NoneType else []

    return {field.name: choices for field in fields(kind) if (choices := of(field.type))}


@dataclass(frozen=True, kw_only=True)
class RotaryScaling:
    """How a model slows its rotary waves, to read more positions than it was first trained on.

    `kind` names the method, and `factor` is the most by which it slows a wave.
    """

    factor: float
    # "linear" slows all the waves alike, and "longrope" each by its own of `wave_factors`.
    kind: Literal["llama3", "linear", "yarn", "longrope"] = "llama3"
    first_positions: int = 1
    few_turns: float = 1.0  # in the first positions; a slower wave is slowed by the whole factor
    many_turns: float = 32.0  # and a faster one is left alone
    amplitude: float = 1.0  # of the rotated queries and keys, with which YaRN sharpens attention
    whole_pairs: bool = True  # whether YaRN rounds those two limits to pairs of dimensions
    wave_factors: tuple[float, ...] = ()  # which hold only within the first positions

    def __post_init__(self) -> None:
        object.__setattr__(self, "wave_factors", tuple(self.wave_factors))
        check_choices(self)


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """The sizes and settings that every kind of model has. Each kind's config extends it."""

    vocab_size: int
    layers: int
    width: int
    max_positions: int
    start_id: int = 0  # the token that an encoder-decoder's decoder reads first
    dropout: float = 0.1
    precision: Precision = "float32"  # of the activations; weights and long sums are float32
    matrix_dtype: Precision = "float32"  # in which a folder's matrices are held, if none is trained

    def __post_init__(self) -> None:
        check_choices(self)
        for name, most in LARGEST.items():
            if (size := getattr(self, name, None) or 0) > most:
                raise NlmError(f"{name} is {size:,}, which is over the limit of {most:,}.")

    @property
    def is_generic(self) -> bool:
        """Say whether this stands for a user's module, whose layers are not known."""
        return type(self) is NetworkConfig

    @property
    def has_last_position(self) -> bool:
        """Say whether the model may have parameters for each position, and so a longest text."""
        return self.is_generic

    @property
    def replacements(self) -> dict[str, type]:
        """Return the user's class for each part that has one."""
        classes = {part: getattr(self, f"{part}_class", None) for part in REPLACEABLE}
        return {part: kind for part, kind in classes.items() if kind}


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(NetworkConfig):
    """The architecture of a Transformer: its sizes, attention, norms, positions and embeddings.

    The defaults are those of BERT-base. The config is frozen, so use `dataclasses.replace` to make
    a variant.
    """

    vocab_size: int = 30_522
    layers: int = 12
    width: int = 768
    biases: bool = True  # in attention and the feed-forward network
    attention_output_bias: bool = True  # Qwen2 has biases only for queries, keys and values.

    heads: int = 12
    key_value_heads: int | None = None  # fewer than `heads` makes groups of queries share one
    head_width: int | None = None  # where it is not width / heads
    scale_scores: bool = True  # by 1 / sqrt(d_k), which T5 leaves out
    score_width: int | None = None  # the d_k of that, where it is not a head's width
    # Of each head's queries and keys (Henry et al. 2020), or of all the heads' together.
    qk_norm: bool | Literal["across_heads"] = False
    window: int | None = None  # a token sees only those fewer than this many positions away
    layer_types: tuple[LayerType, ...] = ()  # repeated over the depth; local ones have `window`
    causal: bool = False  # a token sees none after it
    cross_attention: bool = False
    parallel_residual: bool = False  # The feed-forward network reads the block's input too.

    feed_forward_width: int = 3072
    activation: Activation = "gelu"
    gated: bool = False
    word_head_activation: Activation | None = None  # where that head's is not `activation`
    word_head_bias: bool = True  # in that head's first layer

    experts: int | None = None  # gated feed-forward networks, of which a router picks a few
    experts_per_token: int = 2
    normalize_routing: bool = True  # so that the weights of a token's experts sum to 1
    balancing_weight: float = 0.001  # of the loss that spreads the tokens over the experts

    norm: NormKind = "layer"
    norm_first: bool = False  # before each sublayer, rather than after its residual sum
    norm_epsilon: float = 1e-12
    norm_bias: bool = True  # of a layer norm
    # One on each sublayer's output: a further one as in Gemma, or the "only" one as in OLMo 2.
    output_norms: bool | Literal["only"] = False
    first_attention_norm: bool = True  # ModernBERT has none, after its embeddings' norm.
    embedding_norm: bool = True
    embedding_width: int | None = None  # where it is not `width`, to which a layer then takes it

    positions: PositionKind = "learned"
    absolute_positions: bool = False  # learned ones, beside relative or disentangled ones
    max_positions: int = 512
    position_offset: int = 0  # rows of the learned table before position 0; RoBERTa has two
    padding_id: int | None = None  # a token that takes no learned position, as in RoBERTa
    rotary_base: float = 10_000.0
    local_rotary_base: float | None = None  # of the local layers, which then have no scaling
    rotary_scaling: RotaryScaling | None = None
    rotary_share: float = 1.0  # of each head's dimensions that are rotated
    rotary_layers: tuple[bool, ...] = ()  # repeated over the depth; the others have no positions
    relative_buckets: int = 32
    relative_distance: int = 128  # from which on all distances share a bucket
    token_types: int = 2  # 0 for a model that is not told which text of a pair a token is in

    scale_embeddings: bool = False  # by sqrt(width)
    tied_output: bool = True  # logits come from the token embeddings, not a matrix of their own
    scale_output: bool = False  # by 1 / sqrt(width), before the logits
    output_bias: bool = False  # of the logits
    logit_cap: float | None = None  # which a tanh keeps the logits under, softly

    zero_projections: bool = False  # Each sublayer's last matrix starts at 0, and so adds nothing.
    z_loss: float = 0.0  # the weight of the loss that keeps the softmax's normaliser near 1

    # An encoder-decoder's decoder has the encoder's sizes, unless it is given these.
    decoder_layers: int | None = None
    decoder_heads: int | None = None
    decoder_feed_forward_width: int | None = None
    decoder_embeddings: bool = False  # its own positions and norm, though not its own tokens
    through_decoder: bool = False  # Under a head, a decoder reads the encoder's text again.

    # Subclasses of layers.Attention, FeedForward and Norm, to take their places.
    attention_class: type | None = None
    feed_forward_class: type | None = None
    norm_class: type | None = None

    attention_dropout: float = UNSTATED
    # "plain" is the op alone, whatever the length. An ONNX export leaves the length open.
    attention_kernel: Kernel | Literal["plain"] = "blockwise"
    packed: bool = True  # False promises that each row is one text, with any padding after it
    most_texts: int | None = None  # promises at most so many texts in a row, each in one piece
    # What a block computes again in the backward pass: all of it, nothing, or all but its matmuls.
    rematerialize: Rematerialize = "cheap"

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.attention_dropout, Unstated):
            object.__setattr__(self, "attention_dropout", Unstated(self.dropout))
        if self.heads < 1 or (self.head_width is None and self.width % self.heads):
            raise NlmError(f"A width of {self.width} does not divide into {self.heads} heads.")
        if self.heads % (self.key_value_heads or 1):
            raise NlmError(
                f"{self.heads} heads do not divide among {self.key_value_heads} key-value heads."
            )
        if not 0 < self.rotary_share <= 1:
            raise NlmError(f"rotary_share is {self.rotary_share}, and not above 0 and up to 1.")
        if self.positions == "rotary" and self.rotary_width % 2:
            raise NlmError("Rotary positions turn pairs, so each head needs an even width.")
        waves = self.rotary_scaling.wave_factors if self.rotary_scaling else ()
        if waves and len(waves) != self.rotary_width // 2:
            raise NlmError(f"There are {len(waves)} factors for {self.rotary_width // 2} waves.")
        if self.rotary_layers and self.positions != "rotary":
            raise NlmError("rotary_layers is for rotary positions.")
        if not self.norm_first and (self.parallel_residual or self.output_norms == "only"):
            raise NlmError('parallel_residual and output_norms="only" need norm_first.')
        if self.has_relative_positions and self.window:
            raise NlmError(f"A window cannot be combined with {self.positions} positions.")
        if self.positions == "disentangled" and (self.causal or self.key_heads != self.heads):
            raise NlmError("Disentangled positions are for an encoder with no grouped heads.")
        if self.experts and not (self.gated and 0 < self.experts_per_token <= self.experts):
            raise NlmError("Experts need model.gated, and must be at least experts_per_token.")
        if not (self.norm_first or self.first_attention_norm):
            raise NlmError("Only with norm_first can first_attention_norm be left out.")
        if not set(self.layer_types) <= set(get_args(LayerType)):
            raise NlmError(
                f'layer_types is {list(self.layer_types)}, and not a list like ["local", "global"].'
            )
        if ("local" in self.layer_types or self.local_rotary_base) and not self.window:
            raise NlmError("Local layers need a window, which is model.window.")
        if self.local_rotary_base and self.positions != "rotary":
            raise NlmError("local_rotary_base is for rotary positions.")
        if self.attention_kernel not in ("blockwise", "plain") and (
            self.attention_dropout or self.precision != "bfloat16" or self.has_relative_positions
        ):
            raise NlmError("A fused kernel needs bfloat16, no attention dropout and no bias.")

    @property
    def has_last_position(self) -> bool:
        """Say whether the model has parameters for each position, and so a longest text."""
        return self.positions == "learned" or self.absolute_positions

    @property
    def has_relative_positions(self) -> bool:
        """Say whether each attention score gets a learned term for the distance to its key."""
        return self.positions in ("relative", "disentangled")

    @property
    def stream_dtype(self) -> Precision:
        """Return the type of the residual stream, which is float32 in a pre-norm model."""
        return "float32" if self.norm_first else self.precision

    def of_layer(self, index: int) -> Self:
        """Return the config of the block in layer `index`, which may be local or global."""
        has_norm = self.first_attention_norm or index > 0
        layer = replace(self, layer_types=(), local_rotary_base=None, first_attention_norm=has_norm)
        layer = replace(layer, rotary_layers=())
        if self.rotary_layers and not self.rotary_layers[index % len(self.rotary_layers)]:
            layer = replace(layer, positions="none")
        if self.layer_types and self.layer_types[index % len(self.layer_types)] == "global":
            return replace(layer, window=None)
        base = self.local_rotary_base
        return replace(layer, rotary_base=base, rotary_scaling=None) if base else layer

    def of_decoder(self) -> Self:
        """Return the config of the decoder stack of an encoder-decoder."""
        return replace(
            self,
            layers=self.decoder_layers or self.layers,
            heads=self.decoder_heads or self.heads,
            feed_forward_width=self.decoder_feed_forward_width or self.feed_forward_width,
            causal=True,
            cross_attention=True,
        )

    @property
    def widest_window(self) -> int | None:
        """Return the size of the attention window, or `None` if any layer sees everything."""
        depth = max(self.layers, self.decoder_layers or 0)
        return None if "global" in self.layer_types[:depth] else self.window

    @property
    def query_width(self) -> int:
        """Return the total width of the queries of all the heads."""
        return self.heads * self.head_width if self.head_width else self.width

    @property
    def rotary_width(self) -> int:
        """Return how many of each head's dimensions rotary positions turn."""
        return int(self.query_width // self.heads * self.rotary_share)

    @property
    def key_heads(self) -> int:
        """Return the number of key-value heads."""
        return self.key_value_heads or self.heads

    @property
    def key_width(self) -> int:
        """Return the total width of the keys of all the key-value heads."""
        return self.query_width // self.heads * self.key_heads


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """The architecture of a task head, which has up to two layers. The defaults are BERT's.

    `outputs` is the number of logits, and `pooling` says how a text's tokens become one vector.
    """

    outputs: int
    activation: Activation = "tanh"
    dropout: float = 0.1
    input_dropout: float = 0.0
    pooling: Pooling = "first"
    padding_id: int | None = None  # a token that "last" passes over, as Transformers does
    hidden: bool = True  # A decoder's head has only the output layer,
    output_bias: bool = True  # and no bias there.
    hidden_bias: bool = True
    norm_like: TransformerConfig | None = None  # for a norm after the hidden layer, as ModernBERT's

    def __post_init__(self) -> None:
        check_choices(self)


@dataclass(frozen=True, kw_only=True)
class Seq2SeqConfig(NetworkConfig):
    """The architecture of a `Seq2Seq`. The defaults are a small version of Bahdanau's model."""

    vocab_size: int = 4000
    layers: int = 1
    width: int = 256
    max_positions: int = 128
    dropout: float = 0.2

    cell: Cell = "gru"
    bidirectional: bool = True  # the encoder, with half the width in each direction
    attention: AttentionStyle = "bahdanau"
    score: Score = "additive"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bidirectional and self.width % 2:
            raise NlmError(f"A width of {self.width} does not divide between two directions.")

    @property
    def has_last_position(self) -> bool:
        """Say whether the model has parameters for each position, and so a longest text."""
        return self.attention != "none" and self.score == "location"


@dataclass(frozen=True, kw_only=True)
class BiLMConfig(NetworkConfig):
    """The architecture of `Elmo`. Each of its two language models has half of `width`."""

    vocab_size: int = 4000
    layers: int = 2
    width: int = 512
    max_positions: int = 128

    cell: Cell = "lstm"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % 2:
            raise NlmError(f"A width of {self.width} does not divide between two directions.")


@dataclass(frozen=True, kw_only=True)
class Word2VecConfig(NetworkConfig):
    """The size and objective of `WordVectors`. The defaults are those of Mikolov's word2vec."""

    vocab_size: int = 1_000_000
    layers: int = 0
    width: int = 100
    max_positions: int = 1024
    dropout: float = 0.0

    objective: Literal["skip-gram", "cbow"] = "skip-gram"
    window: int = 5  # the farthest that a word is from one in its context
