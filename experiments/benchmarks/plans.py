"""Compare the memory that `nlm plan` estimates with what XLA's compiler allots for H100s.

    python -m experiments.benchmarks.plans

It needs the extra `cuda`, but no GPU. Only the settings below are given, and the rest are defaults.
"""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from experiments.results import record
from nlm_jax.api import train
from nlm_jax.files import write_json
from nlm_jax.planning.plan import Planned

# The config.json of each published model, which is all that a plan reads.
BERT = {"model_type": "bert"}
LLAMA_70B = {"model_type": "llama", "vocab_size": 128_256, "hidden_size": 8192, "dtype": "bfloat16"}
LLAMA_70B |= {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
LLAMA_70B |= {"intermediate_size": 28_672}
LORA = {"train.lora_rank": 8, "train.lora_targets": "all"}
MUON = {"optim.name": "muon"}


class Case(NamedTuple):
    task: str
    model: str | dict[str, Any]
    batch_size: int
    length: int
    gpus: int = 1  # over which the model is fully sharded
    settings: dict[str, Any] | None = None


CASES = {
    "bert-base": Case("classify", BERT, 128, 128),
    "gpt2-124m": Case("lm", "gpt2-124m", 64, 1024, settings=MUON),
    "llama-8b": Case("lm", "llama-3.1-8b", 8, 1024, gpus=8, settings=MUON),
    "llama-70b": Case("lm", "llama-3.3-70b", 64, 1024, gpus=64, settings=MUON),
    "llama-70b-lora": Case("lm", LLAMA_70B, 8, 2048, gpus=8, settings=LORA),
    "llama-8b-long": Case("lm", "llama-3.1-8b", 8, 32_768, gpus=8, settings=MUON),
    "llama-135m-long": Case("lm", "llama-135m", 1, 32_768, settings=MUON),
}


def plan(case: Case) -> Planned:
    settings = {"train.batch_size": case.batch_size, "data.max_length": case.length}
    settings |= {"mesh.fsdp": case.gpus} | (case.settings or {})
    with TemporaryDirectory() as folder:
        if isinstance(case.model, dict):
            write_json(Path(folder, "config.json"), case.model)
        model = {"model.name": folder if isinstance(case.model, dict) else case.model}
        return train.plan(train.configured(case.task, None, model, settings), f"{case.gpus}xh100")


def measure(case: Case) -> dict[str, Any]:
    planned = plan(case)
    keys = "train.accumulate", "train.rematerialize", "optim.name"
    summary = planned.summary()
    chosen = {key: summary["config"][key] for key in keys}
    return chosen | {"estimated": summary["memory_per_device"], "xla": planned.compiled().numbers}


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"  # The CUDA plug-in would otherwise look for a GPU.
    record("benchmark-plans", {"cases": {name: measure(case) for name, case in CASES.items()}})
