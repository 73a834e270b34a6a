"""Our side, through the public functions and the command alone."""

import contextlib
import io
import json
import sys
from collections.abc import Sequence
from typing import Any

import jax

import nlm_jax
from experiments.benchmarks.speed.timing import timed
from nlm_jax import heap

Job = dict[str, Any]
PLAIN = {"train.recipe": "plain"}  # the same work as the peer does
COMPILING = [0.0]  # seconds: lowering, and XLA's own work


def _count(event: str, seconds: float, **_: Any) -> None:
    if event.endswith(("to_mlir_module_duration", "backend_compile_duration")):
        COMPILING[0] += seconds


jax.monitoring.register_event_duration_secs_listener(_count)


def fine_tune(job: Job) -> Job:
    return _train("classify", job["model"], job, dict(PLAIN), "accuracy")


def train_lm(job: Job) -> Job:
    settings = {"tokenizer.name": job["tokenizer"], "data.max_length": job["context"]}
    return _train("lm", "nanogpt", job, settings, "loss")


def train_translator(job: Job) -> Job:
    settings = {"model.norm_first": True, "model.feed_forward_width": 512}
    settings |= {"tokenizer.name": job["tokenizer"], "train.metric": "loss"}
    return _train("translate", "transformer-small", job, settings, "loss")


def _train(task: str, model: str, job: Job, settings: Job, score: str) -> Job:
    """Run the whole of `nlm train`. Its own clock leaves out compiling, evaluating and saving."""
    settings |= {f"train.{key}": job[key] for key in ("steps", "batch_size", "precision")}
    settings |= {"optim.name": "adamw"}  # as the peer has
    settings |= {"optim.lr": job["lr"], "train.eval_every": job["steps"]}
    settings |= {} if task == "classify" else {"decode.max_new_tokens": 1}  # the peer writes none
    files = {"data": job["files"]["train"], "eval_data": job["files"]["held_out"]}
    heap.tune_for_training()  # as the command does
    results = nlm_jax.train(task, model=model, out=job["out"], settings=settings, **files).results
    assert results
    return {
        "rate": results["examples_per_second"],
        "share_of_matmul_rate": results["mfu"],
        "compile_seconds": COMPILING[0],
        "score": {score: results[score]},
    }


def predict(job: Job) -> Job:
    model = nlm_jax.load(job["model"], precision=job["precision"])
    return _timed(lambda texts: [list(p["scores"].values()) for p in model(texts)], job)


def embed(job: Job) -> Job:
    model = nlm_jax.load(job["model"], precision=job["precision"])
    if not job.get("singly"):
        return _timed(model.embed, job)
    model.warm_up()  # after which it meets each length for the first time on the clock
    return _timed(model.embed, job, warm_on=1)


def continue_text(job: Job) -> Job:
    numbers = translate(job)
    return numbers | {"rate": numbers["rate"] * job["new_tokens"]}


def translate(job: Job) -> Job:
    settings = {"decode.max_new_tokens": job["new_tokens"], "decode.beams": job.get("beams", 1)}
    model = nlm_jax.load(job["model"], precision=job["precision"], settings=settings)
    return _timed(lambda texts: [prediction["text"] for prediction in model(texts)], job)


def _timed(run: Any, job: Job, warm_on: int | None = None) -> Job:
    return timed(run, job, warm_on) | {"compile_seconds": COMPILING[0]}


def predict_once(job: Job) -> Job:
    return {"outputs": [list(_nlm(["predict", job["model"], *job["texts"]])["scores"].values())]}


def train_once(job: Job) -> Job:
    flags = {"model": job["model"], "out": job["out"], "data": job["files"]["train"]}
    flags |= {"eval-data": job["files"]["held_out"]}
    settings = {f"train.{key}": job[key] for key in ("batch_size", "precision")}
    settings |= {"train.epochs": 1, "optim.lr": job["lr"]} | PLAIN
    arguments = [f"--{flag}={value}" for flag, value in flags.items()]
    results = _nlm(
        ["train", "classify", *arguments, *(f"--set={k}={v}" for k, v in settings.items())]
    )
    return {"score": {"accuracy": results["accuracy"]}, "compile_seconds": COMPILING[0]}


def _nlm(arguments: Sequence[str]) -> Job:
    from nlm_jax.cli import main

    sys.argv[1:] = [*arguments, "--json"]
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main()
    return json.loads(printed.getvalue())
