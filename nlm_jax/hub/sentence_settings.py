"""How a sentence-transformers folder turns its token vectors into one for the text."""

import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from nlm_jax.errors import NlmError
from nlm_jax.files import read_json, write_json
from nlm_jax.hub.sentence_dense import DenseStep, read_dense

FILES = ["modules.json", "*_Pooling/config.json", "*sentence*.json"]
FILES += ["*_Dense/config.json", "*_Dense/model.safetensors"]
STEPS = ("Transformer", "Pooling", "Dense", "Normalize")
POOLINGS = {"mean": "mean", "max": "max", "cls": "first", "lasttoken": "last"}
SWITCHES = {"mean": "mean_tokens", "max": "max_tokens", "first": "cls_token", "last": "lasttoken"}


class SentenceSettings(NamedTuple):
    """The defaults are for a folder that says nothing."""

    pooling: str = "mean"
    normalize: bool = False
    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""
    dense: tuple[DenseStep, ...] = ()  # between the pooling and the normalising
    unsupported: tuple[str, ...] = ()  # the steps that the folder has and we do not


def read_sentence_settings(folder: Path, tokenizer_length: int | None) -> SentenceSettings:
    """Since version 6, a folder leaves its length to the tokenizer."""

    def read(name: str, kind: type = dict) -> Any:
        return read_json(folder / name, kind) if (folder / name).exists() else kind()

    try:
        listed = [(m["type"].rpartition(".")[2], m["path"]) for m in read("modules.json", list)]
        steps = dict(listed)
        dense = [read_dense(folder / Path(path).name) for step, path in listed if step == "Dense"]
        place = folder / Path(steps.get("Pooling", "")).name / "config.json"
        pooling = read_json(place) if "Pooling" in steps else {}
    except (KeyError, TypeError, FileNotFoundError) as error:
        raise NlmError(
            f"{folder / 'modules.json'} lists a step that is not whole ({error}).\n"
            "Copy or download the model again."
        ) from error
    modes = _pooling_modes(pooling) or ["mean"]
    text, general = read("sentence_bert_config.json"), read("config_sentence_transformers.json")
    unsupported = [step for step in steps if step not in STEPS]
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
        prompt=(general.get("prompts") or {}).get(general.get("default_prompt_name"), ""),
        dense=tuple(step for step in dense if isinstance(step, DenseStep)),
        unsupported=tuple(unsupported),
    )


def copy_sentence_settings(source: Path, folder: Path, settings: SentenceSettings) -> None:
    """The length is written down, since the tokenizer's becomes that of the fine-tuning."""
    for file in (file for pattern in FILES for file in source.glob(pattern)):
        (copy := folder / file.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
    if settings.max_length:
        stated = read_json(path) if (path := folder / "sentence_bert_config.json").exists() else {}
        write_json(path, stated | {"max_seq_length": settings.max_length})


def write_sentence_settings(folder: Path, settings: SentenceSettings, width: int) -> None:
    """In the older form, which every version of sentence-transformers reads."""
    steps = [("Transformer", ""), ("Pooling", "1_Pooling")]
    steps += [("Dense", step.name) for step in settings.dense]  # whose files have been copied
    steps += [("Normalize", f"{len(steps)}_Normalize")] * settings.normalize
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{step}"}
        for n, (step, path) in enumerate(steps)
    ]
    write_json(folder / "modules.json", modules)
    (folder / "1_Pooling").mkdir(exist_ok=True)
    switches = {f"pooling_mode_{key}": ours == settings.pooling for ours, key in SWITCHES.items()}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width} | switches)
    text = {"max_seq_length": settings.max_length, "do_lower_case": settings.lower_case}
    write_json(folder / "sentence_bert_config.json", text)
    path = folder / "config_sentence_transformers.json"
    general = read_json(path) if path.exists() else {}
    # Every text was trained with this prompt, and `encode_query` would take another.
    names = [*(general.get("prompts") or {}), "default", "query", "document"]
    prompts = dict.fromkeys(names, settings.prompt)
    chosen = {"prompts": prompts, "default_prompt_name": "default"}
    write_json(path, general | (chosen if settings.prompt else {"default_prompt_name": None}))


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    """Newer folders name the mode. Older ones have a switch for each."""
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else named
    on = (key for key, value in config.items() if key.startswith("pooling_mode_") and value)
    return [re.sub(r"^pooling_mode_|_tokens?$", "", key) for key in on]
