"""generation_config.json. Each field is followed, refused or reported."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from pydantic import ValidationError

from nlm_jax import console
from nlm_jax.config.settings import validator
from nlm_jax.decoding.constraints import Constraints
from nlm_jax.errors import NlmError, listing

GENERATION = "generation_config.json"
CONSTRAINTS = [field.name for field in fields(Constraints)]
# How to search is the caller's choice. Each field has the value at which it does nothing.
SEARCH = {"do_sample": False, "num_beams": 1, "max_new_tokens": None, "max_length": None}
OF_SAMPLING = {"temperature": 1, "top_k": 0, "top_p": 1, "typical_p": 1, "min_p": 0, "top_h": None}
OF_SAMPLING |= {"epsilon_cutoff": 0, "eta_cutoff": 0}
OF_BEAMS = {"length_penalty": 1, "early_stopping": False}
UNSUPPORTED: dict[str, Any] = {"encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0}
UNSUPPORTED |= {"guidance_scale": 1, "penalty_alpha": 0, "token_healing": False}
UNSUPPORTED |= {"num_beam_groups": 1, "diversity_penalty": 0}
UNSUPPORTED |= dict.fromkeys(("sequence_bias", "stop_strings", "force_words_ids", "constraints"))
UNSUPPORTED |= dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"))
UNSUPPORTED |= {"dola_layers": None, "max_time": None, "num_return_sequences": 1}
TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# Fields that begin so change how fast a text is written, or what is returned beside it.
NO_EFFECT = """
    _ assistant_ cache_ compile_ continuous_batching_ disable_compile is_assistant low_memory
    max_cache_len max_matching_ngram_ num_assistant_ output_ prefill_ prompt_lookup_
    remove_invalid_values return_ speculation_ target_lookbehind transformers_version use_cache
    use_mtp
"""
FIELDS = {*CONSTRAINTS, *SEARCH, *OF_SAMPLING, *OF_BEAMS, *UNSUPPORTED, *TOKENS}


def constraints_in(name: str, values: Mapping[str, Any]) -> Constraints:
    """Read the constraints, and refuse a field that would change a text and is not followed."""
    stated = {key: values[key] for key in CONSTRAINTS if values.get(key) is not None}
    if not (refused := _in_effect(values, UNSUPPORTED)):
        try:
            return validator(Constraints).validate_python(stated)
        except ValidationError as error:
            refused = [f"{key}={stated[str(key)]}" for key in error.errors()[0]["loc"][:1]]
    raise NlmError(
        f"{name}: {GENERATION} has {listing(refused)}, which is not supported.\n"
        "To generate without that, delete it in a copy of the model's folder."
    )


def report_unused(name: str, values: Mapping[str, Any]) -> None:
    """Tell the user of the fields that are not followed."""
    search = SEARCH | (OF_SAMPLING if values.get("do_sample") else {})
    if unused := _in_effect(values, search | (OF_BEAMS if values.get("num_beams") != 1 else {})):
        console.say(
            f"{name} suggests {listing(unused)} in {GENERATION}, which is not used. "
            "The decode settings choose how to search, and it is greedy by default."
        )
    harmless = tuple(NO_EFFECT.split())
    if unknown := [key for key in values if key not in FIELDS and not key.startswith(harmless)]:
        console.warn(f"{name}: {GENERATION} has unknown fields, not used: {listing(unknown)}.")


def _in_effect(values: Mapping[str, Any], idle: Mapping[str, Any]) -> list[str]:
    return [f"{key}={values[key]}" for key in idle if values.get(key) not in (None, idle[key])]
