"""How a sentence-transformers folder turns its token vectors into one for the text."""

import re
import reprlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from nlm_jax import ops
from nlm_jax.config.architecture import Activation
from nlm_jax.errors import NlmError
from nlm_jax.files import read_json, write_json
from nlm_jax.hub.downloads import may_lack
from nlm_jax.hub.tensors import tensors_in
from nlm_jax.ops.feed_forward import ACTIVATIONS

OF_TEXTS, GENERAL = "sentence_bert_config.json", "config_sentence_transformers.json"
FILES = ["modules.json", OF_TEXTS, GENERAL, "*_Pooling/config.json", "sentence_*_config.json"]
FILES += ["*_Dense/config.json", "*_Dense/model.safetensors"]
# These keys are followed, or do not bear on the vectors.
FOLLOWED = """
    __version__ backend default_prompt_name do_lower_case embedding_dimension include_prompt
    max_seq_length prompts similarity_fn_name truncate_dim unpad_inputs word_embedding_dimension
"""
USUAL = {"model_type": "SentenceTransformer", "transformer_task": "feature-extraction"}
USUAL |= {"module_output_name": "token_embeddings"}
STEPS = ("Transformer", "Pooling", "Dense", "Normalize")
POOLINGS = {"mean": "mean", "max": "max", "cls": "first", "lasttoken": "last"}
SWITCHES = {"mean": "mean_tokens", "max": "max_tokens", "first": "cls_token", "last": "lasttoken"}
THEIR_ACTIVATIONS: dict[str, Activation | None] = {"Identity": None, "Tanh": "tanh"}
THEIR_ACTIVATIONS |= {"ReLU": "relu", "GELU": "gelu", "SiLU": "silu"}
# Any other value of these makes a Dense step more than a layer on the pooled vector.
USUAL_DENSE = {"use_residual": False, "module_input_name": "sentence_embedding"}
USUAL_DENSE |= {"module_output_name": "sentence_embedding"}


@dataclass(frozen=True, eq=False)
class DenseStep:
    """A layer that some folders put after the pooling."""

    name: str  # of its folder
    kernel: Float[np.ndarray, "inputs outputs"]
    bias: Float[np.ndarray, " outputs"] | None
    activation: Activation | None


def through(
    steps: Sequence[DenseStep], x: Float[Array, "*rows width"]
) -> Float[Array, "*rows out"]:
    for step in steps:
        x = ops.linear(x, step.kernel, step.bias)  # type: ignore[arg-type]
        x = ACTIVATIONS[step.activation](x) if step.activation else x
    return x


class SentenceSettings(NamedTuple):
    """The defaults are for a folder that says nothing."""

    pooling: str = "mean"
    normalize: bool = False
    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""
    pair_prompts: tuple[str, str] | None = None  # of queries and documents, if they have their own
    dense: tuple[DenseStep, ...] = ()  # between the pooling and the normalising
    dimensions: int | None = None  # that are kept after the normalising
    unfetched: str | None = None  # a file that the model may have, though the cache does not
    unsupported: tuple[str, ...] = ()  # the steps that the folder has and we do not


@dataclass(frozen=True)
class SentenceFiles:
    """A folder's settings, read when first needed, since most tasks have no use for them."""

    folder: Path
    tokenizer_length: int | None
    has_pair_prompts: bool = True

    @cached_property
    def settings(self) -> SentenceSettings:
        found = _settings_in(self.folder, self.tokenizer_length)
        return found if self.has_pair_prompts else found._replace(pair_prompts=None)


def _read(path: Path, kind: type = dict) -> Any:
    return read_json(path, kind) if path.exists() else kind()


def _settings_in(folder: Path, tokenizer_length: int | None) -> SentenceSettings:
    """Read a folder's settings. Since version 6, it leaves its length to the tokenizer."""
    try:
        modules = _read(folder / "modules.json", list)
        listed = [(module["type"].rpartition(".")[2], module["path"]) for module in modules]
        steps = dict(listed)
        dense = [_dense_in(folder / Path(path).name) for step, path in listed if step == "Dense"]
        place = folder / Path(steps.get("Pooling", "")).name / "config.json"
        pooling = read_json(place) if "Pooling" in steps else {}
    except (KeyError, TypeError, FileNotFoundError) as error:
        raise NlmError(
            f"{folder / 'modules.json'} lists a step that is not whole ({error}).\n"
            "Copy or download the model again."
        ) from error
    modes = _pooling_modes(pooling) or ["mean"]
    texts = (_read(path) for path in sorted(folder.glob("sentence_*_config.json")))
    text: dict[str, Any] = _read(folder / OF_TEXTS) or next(texts, {})
    general = _read(folder / GENERAL)
    prompts = general.get("prompts") or {}
    prompt = prompts.get(general.get("default_prompt_name"), "")
    document = next((prompts[n] for n in ("document", "passage", "corpus") if prompts.get(n)), "")
    pair = prompts.get("query") or prompt, document or prompt
    unsupported = [step for step in steps if step not in STEPS]
    unsupported += _not_followed(text | general | pooling)
    files = ("modules.json", OF_TEXTS, GENERAL) if steps else ("modules.json",)
    unsupported += [problem for problem in dense if isinstance(problem, str)]
    if (places := [STEPS.index(step) for step, _ in listed if step in STEPS]) != sorted(places):
        unsupported.append("its steps in an unusual order")
    if len(modes) > 1 or modes[0] not in POOLINGS or not pooling.get("include_prompt", True):
        unsupported.append(f"its {' and '.join(modes)} pooling")
    return SentenceSettings(
        pooling=POOLINGS.get(modes[0], "mean"),
        normalize="Normalize" in steps,
        max_length=text.get("max_seq_length") or (tokenizer_length if steps else None),
        lower_case=bool(text.get("do_lower_case")),
        prompt=prompt,
        pair_prompts=None if pair == (prompt, prompt) else pair,
        dimensions=general.get("truncate_dim"),
        unfetched=next((name for name in files if may_lack(folder, name)), None),
        dense=tuple(step for step in dense if isinstance(step, DenseStep)),
        unsupported=tuple(unsupported),
    )


def _dense_in(folder: Path) -> DenseStep | str:
    """Read a Dense step, or say what about it is not supported."""
    config = _read(folder / "config.json")
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if not (weights := folder / "model.safetensors").exists():
        return f"a Dense layer that has no {folder.name}/model.safetensors"
    if odd := [key for key, usual in USUAL_DENSE.items() if config.get(key) not in (None, usual)]:
        return f"a Dense layer with {odd[0]}"
    if activation not in THEIR_ACTIVATIONS:
        return f"a Dense layer with the activation {activation}"
    tensors = {t.name: t.read().astype(np.float32) for t in tensors_in(weights)}
    kernel = tensors["linear.weight"].T
    return DenseStep(folder.name, kernel, tensors.get("linear.bias"), THEIR_ACTIVATIONS[activation])


def _not_followed(values: dict[str, Any]) -> list[str]:
    """Name each key that could change the vectors, and that we do not follow."""
    modalities = values.get("modality_config") or {}
    values = values | {"modality_config": "message" if "message" in modalities else None}
    return [
        f"{key}={reprlib.repr(value)}"
        for key, value in values.items()
        if value and key not in FOLLOWED.split() and not key.startswith("pooling_mode")
        if value != USUAL.get(key)
    ]


def copy_sentence_settings(source: Path, folder: Path, settings: SentenceSettings) -> None:
    """Copy the files and write the length down, since fine-tuning changes the tokenizer's."""
    for file in (file for pattern in FILES for file in source.glob(pattern)):
        (copy := folder / file.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
    if settings.max_length:
        write_json(
            folder / OF_TEXTS, _read(folder / OF_TEXTS) | {"max_seq_length": settings.max_length}
        )


def write_sentence_settings(folder: Path, settings: SentenceSettings, width: int) -> None:
    """Write the settings in the older form, which every version of sentence-transformers reads."""
    steps = [("Transformer", ""), ("Pooling", "1_Pooling")]
    steps += [("Dense", step.name) for step in settings.dense]  # whose files have been copied
    if settings.normalize:
        steps.append(("Normalize", f"{len(steps)}_Normalize"))
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{step}"}
        for n, (step, path) in enumerate(steps)
    ]
    write_json(folder / "modules.json", modules)
    (folder / "1_Pooling").mkdir(exist_ok=True)
    switches = {f"pooling_mode_{key}": ours == settings.pooling for ours, key in SWITCHES.items()}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width} | switches)
    text = {"max_seq_length": settings.max_length, "do_lower_case": settings.lower_case}
    write_json(folder / OF_TEXTS, text)
    general = _read(folder / GENERAL)
    general |= {"similarity_fn_name": "cosine", "truncate_dim": settings.dimensions}
    if settings.pair_prompts is None:
        # Every text was trained with this prompt, and `encode_query` would take another.
        names = [*(general.get("prompts") or {}), "default", "query", "document"]
        general["prompts"] = dict.fromkeys(names, settings.prompt)
        general["default_prompt_name"] = "default" if settings.prompt else None
    write_json(folder / GENERAL, general)


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    """List the modes, which newer folders name and older ones have a switch for."""
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else named
    on = (key for key, value in config.items() if key.startswith("pooling_mode_") and value)
    return [re.sub(r"^pooling_mode_|_tokens?$", "", key) for key in on]
