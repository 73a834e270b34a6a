"""Check the fused attention kernel, and time training beside PyTorch, on the devices here.

    python -m experiments.benchmarks.accelerator [--small]

It needs no network or data. The models have random weights, and every row is full of random
tokens, so packing gains nothing. Each side runs in a process of its own, on one device.
"""

import argparse
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from experiments.results import record

TOLERANCE = 0.02  # of the largest value, for bfloat16 against float32
WARM_UP = 3  # steps
DROPOUT = 0.1


@dataclass(frozen=True)
class Case:
    preset: str
    vocab_size: int
    batch_size: int
    length: int
    layers: int = 12
    steps: int = 100
    attention_dropout: float = 0.0
    precision: str = "bfloat16"


CASES = Case("bert-base", 30_522, 128, 128), Case("gpt2-124m", 50_257, 16, 1024)
SMALL = {"vocab_size": 500, "batch_size": 4, "length": 32, "layers": 1, "steps": 8}


def describe_devices() -> dict[str, Any]:
    from nlm_jax.hardware import present_devices

    return asdict(present_devices())


def kernel_errors(platform: str) -> dict[str, float]:
    """In outputs and gradients. Without an accelerator, splash is interpreted."""
    import jax

    from nlm_jax import ops
    from nlm_jax.kernels.fused import fused_attention
    from nlm_jax.kernels.masks import MaskSpec

    kernel = "cudnn" if platform == "cuda" else "splash"
    segments = np.array([[1] * 70 + [2] * 150 + [0] * 35, [1] * 255])
    masks = {
        "full": MaskSpec(segments, segments),
        "causal": MaskSpec(segments, segments, causal=True),
        "window": MaskSpec(segments, segments, causal=True, window=40),
        "cross": MaskSpec(segments, segments[:, 30:131]),
    }

    alone = np.minimum(segments, 1)

    def error(mask: MaskSpec, packed: bool) -> float:
        if not packed:
            mask = mask._replace(
                query_segments=alone, key_segments=alone[:, -mask.key_segments.shape[1] :]
            )
        is_text = (mask.query_segments != 0)[..., None].astype(np.float32)
        options: Any = {"heads": 4, "packed": packed, "interpret": platform == "cpu"}
        keys = (2, mask.key_segments.shape[1], 128)  # two heads of them, for four of queries
        shapes, draws = ((2, 255, 256), keys, keys, (2, 255, 256)), np.random.default_rng(0)
        *inputs, direction = (draws.standard_normal(shape, np.float32) for shape in shapes)

        def with_gradients(attend: Callable) -> list[np.ndarray]:
            output, backward = jax.vjp(jax.jit(lambda *x: attend(*x) * is_text), *inputs)
            return jax.device_get([output, *backward(direction)])

        plain = with_gradients(lambda *x: ops.multi_head_attention(*x, mask.dense(), heads=4))
        fused = with_gradients(lambda *x: fused_attention(kernel, *x, mask, **options))
        pairs = zip(fused, plain, strict=True)
        return float(
            np.max([np.abs(ours - true).max() / np.abs(true).max() for ours, true in pairs])
        )

    return {
        f"{kernel}, {name}{', packed' * packed}": error(mask, packed)
        for name, mask in masks.items()
        for packed in (True, False)
    }


def ours(case: Case) -> dict[str, Any]:
    import nlm_jax
    from nlm_jax.files import read_json

    is_bert, rows = case.preset == "bert-base", max(8 * case.batch_size, case.vocab_size // 32)
    words = np.resize(np.random.default_rng(0).permutation(case.vocab_size), (rows, case.length))
    texts = [" ".join(f"w{word}" for word in row[2 * is_bert :]) for row in words]  # [CLS], [SEP]
    labelled = ["text,label", *(f"{text},{row % 2}" for row, text in enumerate(texts))]
    settings = {f"train.{key}": getattr(case, key) for key in ("steps", "batch_size", "precision")}
    settings |= {"model.layers": case.layers, "model.attention_dropout": case.attention_dropout}
    settings |= {"tokenizer.name": "word", "tokenizer.vocab_size": case.vocab_size}
    settings |= {"data.max_length": case.length, "data.eval_share": 0, "model.dropout": DROPOUT}
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "data.csv" if is_bert else "data.txt"), Path(scratch, "run")
        data.write_text("\n".join(labelled) if is_bert else " ".join(texts), encoding="utf-8")
        model = nlm_jax.train(
            "classify" if is_bert else "lm",
            model=case.preset,
            data=data,
            out=out,
            settings=settings | {"optim.name": "adamw", "optim.lr": 1e-5, "mesh.data": 1},
        )
        kernel = read_json(out / "config.json")["train"]["attention_kernel"]
    assert model.results
    return {key: model.results[key] for key in ("tokens_per_second", "mfu")} | {"kernel": kernel}


def peers_device() -> Any:
    import torch

    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def theirs(case: Case, compiled: bool) -> dict[str, Any]:
    """With PyTorch's fused attention and fused AdamW, and no wait for the device within a run."""
    import torch
    import transformers

    device = peers_device()
    shared = {"vocab_size": case.vocab_size, "attn_implementation": "sdpa"}
    ids = torch.randint(case.vocab_size, (case.batch_size, case.length), device=device)
    if case.preset == "bert-base":
        dropout = {"attention_probs_dropout_prob": case.attention_dropout}
        config = transformers.BertConfig(num_hidden_layers=case.layers, **dropout, **shared)
        model, labels = transformers.BertForSequenceClassification(config), ids[:, 0] % 2
    else:
        dropout = {"attn_pdrop": case.attention_dropout, "use_cache": False}
        config = transformers.GPT2Config(n_layer=case.layers, **dropout, **shared)
        model, labels = transformers.GPT2LMHeadModel(config), ids
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), lr=1e-5, fused=True)
    forward = torch.compile(model) if compiled else model

    def train(steps: int) -> None:
        for _ in range(steps):
            with torch.autocast(device.type, torch.bfloat16, enabled=case.precision == "bfloat16"):
                loss = forward(input_ids=ids, labels=labels).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        next(model.parameters()).sum().item()  # waits for the device

    train(WARM_UP)
    began = time.perf_counter()
    train(case.steps)
    speed = case.steps * ids.numel() / (time.perf_counter() - began)
    return {"tokens_per_second": speed}


def apart(function: Callable, *arguments: Any) -> Any:
    """In a new process, since JAX keeps an accelerator's memory until it exits."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(case: Case, platform: str, rounds: int) -> dict[str, Any]:
    sides: dict[str, tuple] = {"nlm_jax": (ours, case)}
    if platform != "tpu":  # for which PyTorch needs another package and another loop
        sides["transformers"] = theirs, case, False
    if platform == "cuda":
        sides["transformers_compiled"] = theirs, case, True
    runs = [{side: apart(*call) for side, call in sides.items()} for _ in range(rounds)]
    speeds = {s: statistics.median(run[s]["tokens_per_second"] for run in runs) for s in sides}
    print(f"{case.preset}, attention dropout {case.attention_dropout}, tokens a second:", speeds)
    return asdict(case) | {"tokens_per_second": speeds, "runs": runs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side, in turn")
    parser.add_argument("--small", action="store_true", help="try the command, and record nothing")
    arguments, devices = parser.parse_args(), apart(describe_devices)
    if devices["platform"] == "cpu" and not arguments.small:
        parser.error("JAX sees no accelerator, and a CPU would take hours. Try it with --small.")
    errors = apart(kernel_errors, devices["platform"])
    print("Largest errors of fused attention, as shares of the largest value:", errors)
    if not all(error < TOLERANCE for error in errors.values()):
        sys.exit("The fused kernel is wrong here. Train with train.attention_kernel=blockwise.")
    if (platform := devices["platform"]) != "tpu" and apart(peers_device).type != platform:
        sys.exit(f"PyTorch does not see the {platform} device. Install its build for that.")
    changes = (SMALL if arguments.small else {}) | {"precision": devices["precision"]}
    cases = (replace(c, attention_dropout=rate, **changes) for c in CASES for rate in (0, DROPOUT))
    name, rows = re.sub(r"\W+", "-", devices["kind"].lower()), []
    for case in cases:
        rows.append(compare(case, platform, arguments.rounds))
        if not arguments.small:  # after each, since a later one may fail
            result = {"devices": devices, "kernel_errors": errors, "training": rows}
            peers = ("torch", "transformers") * (platform != "tpu")
            record(f"benchmark-accelerator-{name}", result, peers)


if __name__ == "__main__":
    main()
