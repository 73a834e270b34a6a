"""nlm_jax's side, through `train` and `load`."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import nlm_jax
from experiments.benchmarks.accelerator.cases import LEARNING_RATE, LORA_RANK, Case
from experiments.benchmarks.accelerator.timing import PASSES, Clock, timed
from nlm_jax import console, hub
from nlm_jax.files import read_json
from nlm_jax.hub import ModelSpec
from nlm_jax.hub.model_config import FolderConfig
from nlm_jax.runtime import hardware
from nlm_jax.runtime.sharding import make_mesh
from nlm_jax.tokenizers.training import numerals


class Timed(Exception):
    """The run has been timed, and its model need not be saved."""


def describe_devices() -> dict[str, Any]:
    return asdict(hardware.present_devices())


def write_model(case: Case, folder: Path) -> None:
    """Save the random model that every side loads."""
    config = FolderConfig.read(folder / "config.json", case.config)
    spec = ModelSpec(case.model, config, numerals(config.network.vocab_size - 1))
    network, mesh = config.network, make_mesh(data=1)
    if config.family == "encoder":
        model = hub.build_classifier(spec, network, mesh, "classify", config.head("classify", 2))
        hub.save(spec, model, folder, {"task": "classify"}, labels=("0", "1"))
    else:  # Llamas are published in bfloat16.
        dtype = "bfloat16" if case.model == "llama-1b" else "float32"
        hub.save(
            spec, hub.build_generator(spec, network, mesh), folder, {"task": "lm"}, dtype=dtype
        )


def run(case: Case, folder: Path, precision: str, changes: dict[str, Any]) -> dict[str, Any]:
    with console.quietly(but_warnings=True):
        if case.trains:
            return _train(case, folder, changes | {"train.precision": precision})
        model = nlm_jax.load(folder, precision=precision, settings={"mesh.data": 1})
        texts, settings = case.texts(), {"decode.max_new_tokens": case.new_tokens or None}

        def one_pass() -> Any:
            first = model(texts, settings=settings)[0]
            return first["text"].split() if case.new_tokens else first["scores"]["1"]

        return timed(case, one_pass)


def _train(case: Case, folder: Path, changes: dict[str, Any]) -> dict[str, Any]:
    steps, clock, losses = case.examples // case.batch_size, Clock(case), []
    settings = {"train.batch_size": case.batch_size, "train.steps": PASSES * steps}
    settings |= {"train.log_every": steps, "train.eval_every": PASSES * steps}
    settings |= {"optim.lr": LEARNING_RATE, "data.eval_share": 0, "mesh.data": 1}

    def after_a_pass(line: dict[str, float]) -> None:
        clock.tick()
        losses.append(line["loss"])
        if clock.is_done:
            raise Timed

    with TemporaryDirectory() as scratch:
        out, data = Path(scratch, "run"), Path(scratch, "ids.npy")
        if case.job == "classify":
            data = {"text": case.texts(), "label": case.labels()}
            settings["train.recipe"] = "plain"
        else:  # The last window needs one more token to predict.
            np.save(data, np.concatenate([*case.token_ids(), [1]]))
            settings["data.max_length"] = case.length
            settings["train.lora_rank"] = LORA_RANK if case.job == "lora" else None
        task = "classify" if case.job == "classify" else "lm"
        options: Any = {"settings": settings | changes, "trackers": [after_a_pass]}
        with suppress(Timed):
            nlm_jax.train(task, model=folder, data=data, out=out, **options)
        chosen = read_json(out / "config.json")["train"]
    kept = {key: chosen[key] for key in ("attention_kernel", "accumulate", "rematerialize")}
    return clock.measured() | {"sample": losses[0]} | kept
