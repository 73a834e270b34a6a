"""How each architecture names its settings and weights in a Transformers folder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nlm_jax.config.architecture import Activation, Family, NetworkConfig, TransformerConfig
from nlm_jax.errors import NlmError

ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}
THEIR_ACTIVATIONS = {ours: theirs for theirs, ours in reversed(ACTIVATIONS.items())}
# The keys that most architectures have for these fields.
USUAL_KEYS = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "feed_forward_width": "intermediate_size",
    "activation": "hidden_act",
    "max_positions": "max_position_embeddings",
}
Values = Mapping[str, Any]  # of config.json
Names = dict[str, str]  # our name -> theirs


def activation_in(values: Values, key: str, usual: str) -> Activation:
    if (name := values.get(key, usual)) not in ACTIVATIONS:
        raise NlmError(f"{key} is {name!r}, which is not supported.")
    return ACTIVATIONS[name]


def without(names: Names, ours: str) -> Names:
    return {name: theirs for name, theirs in names.items() if name != ours}


def projections(pattern: str, *names: str, of: str = "attention") -> Names:
    """Name an attention's query, key, value and output layers, by putting `names` in a pattern."""
    parts = zip(("query", "key", "value", "output"), names, strict=True)
    return {f"{of}.{ours}": pattern.format(theirs) for ours, theirs in parts}


def blocks(stack: str, layer: str, modules: Names) -> Names:
    """Turn the names within a block into whole names."""
    return {f"{stack}.blocks.{ours}": f"{layer}.{theirs}" for ours, theirs in modules.items()}


@dataclass(frozen=True)
class Head:
    modules: Names  # as in Architecture
    dropout_key: str | None = "classifier_dropout"  # None for a head with no dropout
    activation: Activation = "tanh"
    drops_input: bool = False
    # Further fields of its HeadConfig, from config.json and the network's config.
    read: Callable[[Values, Any], dict[str, Any]] = lambda values, network: {}


class Classifier(NamedTuple):
    """A decoder or an encoder-decoder under a head for sequences."""

    class_name: str  # which the head completes
    head: Head
    prefix: str | None = None  # where it is not the one that the model has when it writes


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: Family = "encoder"
    network: type[NetworkConfig] = TransformerConfig
    task: str | None = None  # of an encoder with no head, where that is always the same
    paper: str = ""
    class_name: str  # in Transformers, which an encoder's head completes
    prefix: str = ""  # of the weights under the head, in a model that has one
    keys: Names  # a field of TransformerConfig -> its key in config.json
    defaults: dict[str, Any]  # fields whose default is not BERT-base's
    # Our module -> theirs; {base} is the prefix, and {layer} and {expert} are numbers. Modules
    # that share a name are stored side by side in one tensor, in this order.
    modules: Names
    interleaves_heads: bool = False  # A shared tensor has each head's query, key and value in turn.
    kernels_transposed: bool = True  # in the blocks, as PyTorch's Linear: (outputs, inputs)
    # Options that change what the model computes, each with the value that we implement.
    supported: Mapping[str, Any] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # for keys; these win
    also_read: tuple[str, ...] = ()  # the keys that `read` or a head follows, or that do nothing
    # A tensor that is tied to others may be stored under their names. The first one found is read.
    stored_as: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    output_table: str = ""  # the tensor that is tied to the token embeddings
    # For what no single key says: from config.json to fields, and from a config to config.json.
    read: Callable[[Values], dict[str, Any]] = lambda values: {}
    write: Callable[[Any], dict[str, Any]] = lambda config: {}
    heads: dict[str, Head] = field(default_factory=dict)  # an encoder's, by task
    can_store_pooling: bool = False  # whether its block can store mean pooling
    classifier: Classifier | None = None
    # The table for a folder that has other names, by its config.json.
    variant: Callable[[Values], "Architecture | None"] = lambda values: None
    absent: tuple[str, ...] = ()  # the tensors of norms that we have only to keep the layers alike
    rows: Names = field(default_factory=dict)  # vectors, stored as (1, n)
    norm_offset: float = 0.0  # which is added to each stored scale

    def under_a_head(self) -> "Architecture":
        """Describe a model that writes as the body of its classifier, named as an encoder."""
        assert self.classifier
        name, head, prefix = self.classifier
        body = {"causal": self.family == "decoder", "through_decoder": self.family != "decoder"}
        body |= {"tied_output": True, "output_bias": False}  # So it has no parameters for logits.
        modules = {f"encoder.{ours}": theirs for ours, theirs in self.modules.items()}
        return replace(
            self,
            family="encoder",
            class_name=name,
            prefix=prefix or self.prefix,
            modules=modules,
            read=lambda values: self.read(values) | body,
            heads=dict.fromkeys(("classify", "regress"), head),
        )
