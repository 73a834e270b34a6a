"""How each architecture names its settings and weights in a Transformers folder."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nlm_jax.config.architecture import Activation, Family, NetworkConfig, TransformerConfig

ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}


@dataclass(frozen=True)
class Head:
    modules: Mapping[str, str]  # as in Architecture
    dropout_key: str | None = "classifier_dropout"  # None for a head with no dropout
    activation: Activation = "tanh"
    drops_input: bool = False


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: Family = "encoder"
    network: type[NetworkConfig] = TransformerConfig
    task: str | None = None  # of an encoder with no head, where that is always the same
    class_name: str  # in Transformers, which an encoder's head completes
    prefix: str = ""  # of the weights under the head, in a model that has one
    keys: Mapping[str, str]  # a field of TransformerConfig -> its key in config.json
    defaults: Mapping[str, Any]  # fields whose default is not BERT-base's
    # Our module -> theirs; {base} is the prefix and {layer} a number. Modules that share a name
    # are stored side by side in one tensor, in this order.
    modules: Mapping[str, str]
    kernels_transposed: bool = True  # PyTorch's Linear stores (outputs, inputs)
    # Options that change what the model computes, each with the value that we implement.
    supported: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)  # for keys; these win
    also_read: tuple[str, ...] = ()  # the keys that `read` or a head follows
    # A tensor that is tied to others may be stored under their names. The first one found is read.
    stored_as: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    output_table: str = ""  # the tensor that is tied to the token embeddings
    # For what no single key says: from config.json to fields, and from a config to config.json.
    read: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda values: {}
    write: Callable[[Any], dict[str, Any]] = lambda config: {}
    heads: Mapping[str, Head] = dataclasses.field(default_factory=dict)  # an encoder's, by task
    positions_follow_padding_id: bool = False
    can_store_pooling: bool = False  # whether its block can be a pooling_layer
