"""How each architecture names its settings and weights in a Transformers folder.

Supporting another one means adding an entry here.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nlm_jax.config.architecture import Activation

ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    class_stem: str  # of its classes' names, as in BertForSequenceClassification
    prefix: str  # of the encoder's weights, in a model that has a head
    keys: Mapping[str, str]  # a field of TransformerConfig -> its key in config.json
    defaults: Mapping[str, Any]  # fields whose default is not BERT-base's
    modules: Mapping[str, str]  # our module -> theirs; {base} is the prefix and {layer} a number
    head_activation: Activation = "tanh"
    head_dropout_key: str = "classifier_dropout"
    head_drops_input: bool = False
    positions_follow_padding_id: bool = False


def _encoder_modules(layer: str, blocks: Mapping[str, str]) -> dict[str, str]:
    return {
        "encoder.embeddings.tokens": "{base}embeddings.word_embeddings",
        "encoder.embeddings.positions": "{base}embeddings.position_embeddings",
        "encoder.embeddings.types": "{base}embeddings.token_type_embeddings",
        "encoder.embeddings.norm": "{base}embeddings.LayerNorm",
    } | {f"encoder.stack.blocks.{ours}": f"{layer}.{theirs}" for ours, theirs in blocks.items()}


BERT = Architecture(
    class_stem="Bert",
    prefix="bert.",
    keys={
        "vocab_size": "vocab_size",
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "heads": "num_attention_heads",
        "feed_forward_width": "intermediate_size",
        "activation": "hidden_act",
        "norm_epsilon": "layer_norm_eps",
        "max_positions": "max_position_embeddings",
        "token_types": "type_vocab_size",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
    },
    defaults={},
    modules=_encoder_modules(
        "{base}encoder.layer.{layer}",
        {
            "attention.query": "attention.self.query",
            "attention.key": "attention.self.key",
            "attention.value": "attention.self.value",
            "attention.output": "attention.output.dense",
            "attention_norm": "attention.output.LayerNorm",
            "feed_forward.up": "intermediate.dense",
            "feed_forward.down": "output.dense",
            "feed_forward_norm": "output.LayerNorm",
        },
    )
    | {"head.hidden": "{base}pooler.dense", "head.output": "classifier"},
)

DISTILBERT = Architecture(
    class_stem="DistilBert",
    prefix="distilbert.",
    keys={
        "vocab_size": "vocab_size",
        "layers": "n_layers",
        "width": "dim",
        "heads": "n_heads",
        "feed_forward_width": "hidden_dim",
        "activation": "activation",
        "max_positions": "max_position_embeddings",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
    },
    defaults={"layers": 6, "token_types": 0},
    modules=_encoder_modules(
        "{base}transformer.layer.{layer}",
        {
            "attention.query": "attention.q_lin",
            "attention.key": "attention.k_lin",
            "attention.value": "attention.v_lin",
            "attention.output": "attention.out_lin",
            "attention_norm": "sa_layer_norm",
            "feed_forward.up": "ffn.lin1",
            "feed_forward.down": "ffn.lin2",
            "feed_forward_norm": "output_layer_norm",
        },
    )
    | {"head.hidden": "pre_classifier", "head.output": "classifier"},
    head_activation="relu",
    head_dropout_key="seq_classif_dropout",
)

ROBERTA = dataclasses.replace(
    BERT,
    class_stem="Roberta",
    prefix="roberta.",
    defaults={"vocab_size": 50_265},
    modules={
        **BERT.modules,
        "head.hidden": "classifier.dense",
        "head.output": "classifier.out_proj",
    },
    head_drops_input=True,
    positions_follow_padding_id=True,
)

ARCHITECTURES = {  # by the model_type of config.json
    "bert": BERT,
    "distilbert": DISTILBERT,
    "roberta": ROBERTA,
    "xlm-roberta": dataclasses.replace(ROBERTA, class_stem="XLMRoberta", defaults={}),
}
