"""LoRA adapters in PEFT's format, as they are read."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nlm_jax.errors import NlmError, listing
from nlm_jax.files import cache_folder, private_cache, read_json, write_text
from nlm_jax.hub.architectures.heads import ENCODER_HEADS
from nlm_jax.hub.model_config import DETAILS
from nlm_jax.hub.tensors import tensors_in

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE = "base.txt"  # in a run folder, with the path of its adapter's local base
WRAPPERS = "base_model.model."  # PEFT's own modules, before each of the model's names
TASK_TYPES = {
    "classify": "SEQ_CLS",
    "regress": "SEQ_CLS",
    "tag": "TOKEN_CLS",
    "answer": "QUESTION_ANS",
    "lm": "CAUSAL_LM",
    "translate": "SEQ_2_SEQ_LM",
    "denoise": "SEQ_2_SEQ_LM",
    "embed": "FEATURE_EXTRACTION",
}
# With any of these, an adapter is more than W + (alpha / r) B A.
UNSUPPORTED = """
    alora_invocation_tokens arrow_config layer_replication lora_bias loftq_config megatron_config
    target_parameters trainable_token_indices use_bdlora use_dora use_qalora
"""
KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # of the ways to start an adapter


def note_base(digest: str, folder: Path) -> None:
    """Note in the cache where a local base is, which serves an adapter that is in no run folder."""
    with suppress(OSError):
        write_text(private_cache("bases") / digest, str(folder.resolve()))


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = [folder / CONFIG, folder / WEIGHTS]
        self._values = values = read_json(folder / CONFIG)
        refused = [key for key in UNSUPPORTED.split() if values.get(key)]
        if values.get("peft_type") != "LORA":
            refused.append("peft_type")
        if values.get("init_lora_weights", True) not in KEEP_THE_BASE:
            refused.append("init_lora_weights")
        if refused:
            self.refuse(f"{CONFIG} has {refused[0]}={values.get(refused[0])!r}")
        if not (folder / WEIGHTS).exists():
            raise NlmError(
                f"{folder} has {CONFIG}, but no {WEIGHTS}.\nAn adapter_model.bin is a pickle, and "
                "is not read: load it in PEFT, whose save_pretrained writes safetensors."
            )
        tensors = {t.name.removeprefix(WRAPPERS): t for t in tensors_in(folder / WEIGHTS)}
        self.factors = {name: t for name, t in tensors.items() if "lora_" in name}
        # A layer that has an update is within a wrapper, and a saved bias has that in its name.
        self.whole = {
            name.replace(".base_layer", ""): t for name, t in tensors.items() if "lora_" not in name
        }
        self.modules = sorted({name.partition(".lora_")[0] for name in self.factors})
        plain = {f"{module}.lora_{factor}.weight" for module in self.modules for factor in "AB"}
        if others := sorted(plain ^ self.factors.keys()):
            self.refuse(f"it has or lacks the tensors {listing(others, 3)}")

    @property
    def base(self) -> str:
        """The MODEL that it adapts. That may be in the adapter's own folder."""
        name, revision = self._values.get("base_model_name_or_path"), self._values.get("revision")
        if (self.folder / "config.json").exists():
            return str(self.folder)
        if not name:
            raise NlmError(f"{self.files[0]} names no base.\nFill in base_model_name_or_path.")
        return f"{name}@{revision}" if revision else self._local_base() or str(name)

    def _local_base(self) -> str | None:
        """Find the base of an adapter of ours, whose path the run's folder and the cache note."""
        details = self.folder / DETAILS
        digest = read_json(details).get("base") if details.exists() else None
        runs = (folder / BASE for folder in self.folder.resolve().parents[:2])
        notes = [*runs, cache_folder() / "bases" / Path(digest).name] if digest else []
        paths = (note.read_text(encoding="utf-8") for note in notes if note.is_file())
        is_stated = Path(self._values["base_model_name_or_path"]).parent != Path()
        return None if is_stated else next((path for path in paths if Path(path).is_dir()), None)

    def head_values(self, base: dict[str, Any]) -> dict[str, Any]:
        """State the head for config.json. PEFT stores its size only as a tensor's shape."""
        # With no task_type, PEFT notes the class of the model instead.
        noted = str((self._values.get("auto_mapping") or {}).get("base_model_class"))
        kinds = (
            name
            for name, head in ENCODER_HEADS.items()
            if TASK_TYPES.get(name, "") == self._values.get("task_type")
            or noted.endswith(head.class_suffix)
        )
        last = r"(classifier|score|qa_outputs|out_proj)\.weight"
        sizes = [t.shape[0] for name, t in self.whole.items() if re.search(rf"(^|\.){last}$", name)]
        kind = next(kinds, None)
        if kind is None and sizes and not base.get("id2label"):
            raise NlmError(
                f"{self.files[0]} has no task_type, to say what the adapter's head is for.\n"
                'Fill it in, as with "SEQ_CLS".'
            )
        if kind and not sizes and ENCODER_HEADS[kind].class_suffix not in str(base):
            raise NlmError(
                f"{self.folder} is for {kind}, but neither it nor its base holds that head.\n"
                "Train it again with a task_type in its LoraConfig, so that PEFT saves the head."
            )
        if kind is None or not sizes:
            return {}
        values = {"architectures": [ENCODER_HEADS[kind].class_suffix], "num_labels": sizes[0]}
        is_named = len(base.get("id2label") or ()) == sizes[0]
        return values if is_named else values | {"id2label": None, "label2id": None}

    def updated(self, module: str, weight: np.ndarray, by_outputs: bool) -> np.ndarray:
        """Return W + (alpha / r) B A, in float32. Most layers store W `by_outputs`, as B A is."""
        a, b = (self.factors[f"{module}.lora_{f}.weight"].read().astype(np.float32) for f in "AB")
        patterns = (self._values.get("alpha_pattern") or {}).items()
        rank = len(a)
        own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(own, self._values.get("lora_alpha", 8))
        if (weight if by_outputs else weight.T).shape != (len(b), a.shape[1]) or b.shape[1] != rank:
            raise NlmError(
                f"{self.folder}: the update of {module} does not fit {self.base}.\n"
                "Check that this is the adapter's base."
            )
        update = alpha / (math.sqrt(rank) if self._values.get("use_rslora") else rank) * b @ a
        return weight.astype(np.float32) + (update if by_outputs else update.T)

    def refuse(self, reason: str) -> None:
        raise NlmError(
            f"{self.folder} is not a plain LoRA adapter: {reason}.\n"
            "Merge it with PEFT's merge_and_unload, and save the model to a new folder."
        )
