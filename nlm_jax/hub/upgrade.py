"""Formats 1 and 2 of a model folder, for the models that they saved and the runs that they began.

They passed over some fields of a folder. To follow those would change a trained model.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenizers import normalizers

from nlm_jax.hub.architectures import PUBLISHED
from nlm_jax.hub.generation import CONSTRAINTS, UNSUPPORTED
from nlm_jax.hub.model_config import FolderConfig
from nlm_jax.hub.spec import ModelSpec
from nlm_jax.hub.weights import Weights
from nlm_jax.tokenizers import Tokenizer, classes, loading

UNREAD = {"is_causal", "layer_types", "attention_chunk_size", "dense_act_fn", "is_gated_act"}
UNREAD |= {"per_layer_config", "kv_sharing_modes", "tie_encoder_decoder", "label2id"}
UNREAD |= {"add_cross_attention", "is_encoder_decoder", "sliding_window", "is_decoder"}
UNREAD_IN_GENERATION = {*CONSTRAINTS, *UNSUPPORTED, "decoder_start_token_id"}
FINGERPRINTED = ("config.json", *loading.FILES[: loading.FILES.index("tokenizer.model")])


@dataclass(frozen=True)
class Upgrade:
    """How to read one folder for one run. In the current format, it changes nothing."""

    begun_in: int  # the format of the run that opens the folder
    details: Mapping[str, Any] = field(default_factory=dict)  # of the folder's nlm.json

    @property
    def version(self) -> int:
        """The older of the run's format and the folder's."""
        return min(self.begun_in, self.details.get("format_version", self.begun_in))

    @property
    def reads_adapters(self) -> bool:
        """Whether an adapter beside a model's weights counts. Format 1 passed over it."""
        return self.begun_in > 1

    def config_values(self, values: dict[str, Any]) -> dict[str, Any]:
        """Leave out the keys of config.json that format 1 did not read."""
        architecture = PUBLISHED.get(str(values.get("model_type")))
        if self.version > 1 or architecture is None:
            return values
        unread = {*UNREAD, *architecture.aliases, *UNREAD_IN_GENERATION}
        unread -= {*architecture.keys.values()}
        return {key: value for key, value in values.items() if key not in unread}

    def believes_tying(self, config: FolderConfig) -> bool:
        """Say whether a config that ties the output layer wins over weights that do not.

        It did in format 1, unless it was of a T5 that does not scale its output.
        """
        return self.version == 1 and config.values.get("scale_decoder_outputs") is not False

    def tokenizer(self, folder: Path) -> Tokenizer:
        """Load the folder's tokenizer."""
        return Tokenizer.load(folder) if self.version > 1 else _first_tokenizer(folder)

    def spec(self, spec: ModelSpec) -> ModelSpec:
        """Give a spec the generation settings, prompts and fingerprint that its format had."""
        assert spec.path and spec.weights and spec.sentence_files
        if self.version == 1 and spec.config.family != "encoder":
            kept = {k: v for k, v in spec.generation.items() if k not in UNREAD_IN_GENERATION}
            generation = kept | {"eos_token_id": spec.end_ids}
        else:
            generation = dict(spec.generation)
        # Format 2 trained both texts of a pair with the default prompt.
        trained_in = self.version if self.details.get("task") == "embed" else self.begun_in
        files = replace(spec.sentence_files, has_pair_prompts=trained_in > 2)
        digest = _first_fingerprint(spec.path, spec.weights) if self.begun_in == 1 else None
        return replace(spec, generation=generation, sentence_files=files, fixed_fingerprint=digest)


def _first_tokenizer(folder: Path) -> Tokenizer:
    """Load a tokenizer as format 1 did, and drop a class that would tokenise it otherwise."""
    stated = loading.stated_config(folder)
    whole = loading.whole_config(folder)
    backend = loading.load_backend(folder, whole, as_stored=True)
    if isinstance(backend.normalizer, normalizers.BertNormalizer) and "do_lower_case" in stated:
        backend.normalizer.lowercase = stated["do_lower_case"]
    is_alike = backend.to_str() == loading.load_backend(folder, whole).to_str()
    stated["tokenizer_class"] = whole["tokenizer_class"] if is_alike else classes.GENERIC
    stated |= {"truncation_side": "right", "clean_up_tokenization_spaces": False}
    if backend.encode("").ids[1:] and any(backend.encode("a", "a").type_ids):  # as BERT's does
        stated["model_input_names"] = classes.WITH_TYPES
    return Tokenizer(backend, stated, folder)


def _first_fingerprint(folder: Path, weights: Weights) -> str:
    """Digest the weights and the bytes of the other files, as format 1 did."""
    digest = hashlib.sha256(weights.fingerprint().encode())
    for name in FINGERPRINTED:
        if (folder / name).exists():
            digest.update((folder / name).read_bytes())
    return digest.hexdigest()
