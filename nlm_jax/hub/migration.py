"""A folder as format 1 read it, for the models that it saved and the runs that it began.

It passed over some fields of a folder. Following them now would change a trained model.
"""

import hashlib
from pathlib import Path
from typing import Any

from tokenizers import normalizers

from nlm_jax.hub.architectures import PUBLISHED
from nlm_jax.hub.generation import CONSTRAINTS, UNSUPPORTED
from nlm_jax.tokenizers import Tokenizer, classes, loading

UNREAD = {"is_causal", "layer_types", "attention_chunk_size", "dense_act_fn", "is_gated_act"}
UNREAD |= {"per_layer_config", "kv_sharing_modes", "tie_encoder_decoder", "label2id"}
UNREAD |= {"add_cross_attention", "is_encoder_decoder", "sliding_window", "is_decoder"}
UNREAD_IN_GENERATION = {*CONSTRAINTS, *UNSUPPORTED, "decoder_start_token_id"}
FINGERPRINTED = ("config.json", *loading.FILES[: loading.FILES.index("tokenizer.model")])


def config(values: dict[str, Any]) -> dict[str, Any]:
    if (architecture := PUBLISHED.get(str(values.get("model_type")))) is None:
        return values
    unread = {*UNREAD, *architecture.aliases, *UNREAD_IN_GENERATION} - {*architecture.keys.values()}
    return {key: value for key, value in values.items() if key not in unread}


def generation(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in UNREAD_IN_GENERATION}


def tokenizer(folder: Path) -> Tokenizer:
    """It loses a class that would tokenise otherwise, so that it is saved as it runs."""
    stated, whole = loading.stated_config(folder), loading.whole_config(folder)
    backend = loading.load_backend(folder, whole, as_stored=True)
    if isinstance(backend.normalizer, normalizers.BertNormalizer) and "do_lower_case" in stated:
        backend.normalizer.lowercase = stated["do_lower_case"]
    is_alike = backend.to_str() == loading.load_backend(folder, whole).to_str()
    stated["tokenizer_class"] = whole["tokenizer_class"] if is_alike else classes.GENERIC
    stated |= {"truncation_side": "right", "clean_up_tokenization_spaces": False}
    if backend.encode("").ids[1:] and any(backend.encode("a", "a").type_ids):  # as BERT's does
        stated["model_input_names"] = classes.WITH_TYPES
    return Tokenizer(backend, stated, folder)


def fingerprint(folder: Path, of_weights: str) -> str:
    digest = hashlib.sha256(of_weights.encode())
    for name in FINGERPRINTED:
        if (folder / name).exists():
            digest.update((folder / name).read_bytes())
    return digest.hexdigest()
