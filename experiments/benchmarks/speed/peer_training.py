"""The recipe of Transformers' Trainer, in a bare loop that spares it the Trainer's overhead."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from experiments.benchmarks.speed.peer_setup import DEVICE, Job, precision

Inputs = dict[str, torch.Tensor]
Loss = Callable[[Any, Inputs], torch.Tensor]


def fine_tune(job: Job) -> Job:
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(job["model"])

    def inputs(batch: Sequence[Any]) -> Inputs:
        *texts, labels = map(list, zip(*batch, strict=True))
        encoded = tokenizer(*texts, padding=True, return_tensors="pt")
        return {**encoded.to(DEVICE), "labels": torch.tensor(labels, device=DEVICE)}

    numbers = _train(job, model, list(map(inputs, _batches(job))), _own_loss, beta2=0.999)
    right, held_out = 0, job["held_out"]
    with torch.inference_mode():
        for batch in (inputs(held_out[at : at + 32]) for at in range(0, len(held_out), 32)):
            right += int((model(**batch).logits.argmax(-1) == batch["labels"]).sum())
    model.save_pretrained(Path(job["out"]))
    return numbers | {"score": {"accuracy": right / len(held_out)}}


train_once = fine_tune


def train_lm(job: Job) -> Job:
    tokenizer, context = (
        transformers.AutoTokenizer.from_pretrained(job["tokenizer"]),
        job["context"],
    )
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), n_positions=context, n_embd=128, n_layer=4, n_head=4,
        resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False,
        initializer_range=_deviation(128),
        activation_function="gelu_pytorch_tanh" if job["tuned"] else "gelu_new",
    )  # fmt: skip

    def windows(name: str) -> torch.Tensor:
        text = Path(job["files"][name]).read_text(encoding="utf-8")
        return torch.tensor(tokenizer(text).input_ids, device=DEVICE).unfold(
            0, context + 1, context
        )

    def loss(model: Any, batch: Inputs) -> torch.Tensor:
        return _cross_entropy(model(batch["input_ids"]).logits, batch["labels"])

    def inputs(rows: torch.Tensor) -> Inputs:
        return {"input_ids": rows[:, :-1].contiguous(), "labels": rows[:, 1:].contiguous()}

    model, train = transformers.GPT2LMHeadModel(config), windows("train")
    batches = list(map(inputs, train[torch.randperm(len(train))].split(job["batch_size"])))
    numbers = _train(job, model, batches, loss, beta2=0.99)
    with torch.inference_mode():
        losses = [float(loss(model, inputs(rows))) for rows in windows("held_out").split(20)]
    return numbers | {"score": {"loss": sum(losses) / len(losses)}}


def train_translator(job: Job) -> Job:
    """Train M2M100, which is our network: norms first, sinusoids, ReLU and one scaled table."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["tokenizer"])
    sizes = {"layers": 3, "attention_heads": 4, "ffn_dim": 512, "layerdrop": 0.0}
    config = transformers.M2M100Config(
        vocab_size=len(tokenizer), d_model=256, attention_dropout=0.0, use_cache=False,
        pad_token_id=tokenizer.pad_token_id, decoder_start_token_id=tokenizer.bos_token_id,
        init_std=_deviation(256),
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
    )  # fmt: skip

    def inputs(batch: Sequence[Any]) -> Inputs:
        source, target = (
            tokenizer(list(texts), padding=True, return_tensors="pt").to(DEVICE)
            for texts in zip(*batch, strict=True)
        )
        read = target.input_ids.roll(1, 1)
        read[:, 0] = tokenizer.bos_token_id
        labels = target.input_ids.masked_fill(target.attention_mask == 0, -100)
        return {**source, "decoder_input_ids": read, "labels": labels}

    def loss(model: Any, batch: Inputs, smoothing: float = 0.1) -> torch.Tensor:
        given = {name: tensor for name, tensor in batch.items() if name != "labels"}
        return _cross_entropy(model(**given).logits, batch["labels"], smoothing)

    model = transformers.M2M100ForConditionalGeneration(config)
    numbers = _train(job, model, list(map(inputs, _batches(job))), loss, beta2=0.98)
    with torch.inference_mode():
        return numbers | {"score": {"loss": float(loss(model, inputs(job["held_out"]), 0))}}


def _train(job: Job, model: Any, batches: Sequence[Inputs], loss: Loss, beta2: float) -> Job:
    """Time training with fused AdamW, as the Trainer has it, but not tokenising or padding."""
    model.to(DEVICE).train()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=job["lr"], betas=(0.9, beta2), fused=True)
    steps = len(batches)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    if job["compiled"]:
        loss = torch.compile(loss, dynamic=len({b["input_ids"].shape for b in batches}) > 1)

    def step(batch: Inputs) -> float:
        with precision(job):
            value = loss(model, batch)
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return value.item()

    began = time.perf_counter()
    if job["work"] != "train_once":  # the rate is still 0, so these steps only warm up
        by_size = sorted(batches, key=lambda batch: batch["input_ids"].numel())
        for batch in (by_size[0], by_size[-1]):
            step(batch)
        for state in optimizer.state.values():
            torch._foreach_zero_(list(state.values()))
    warm_up, seconds, examples = time.perf_counter() - began, 0.0, 0
    for batch in batches:
        graphs, began = _graphs(job), time.perf_counter()
        step(batch)
        schedule.step()
        if _graphs(job) == graphs:
            seconds, examples = (
                seconds + time.perf_counter() - began,
                examples + len(batch["labels"]),
            )
        else:
            warm_up += time.perf_counter() - began
    model.eval()
    masks = [b.get("attention_mask", torch.ones(1)) for b in batches]
    return {
        "rate": examples / seconds,
        "compile_seconds": warm_up * job["compiled"],
        "share_of_real_tokens": sum(float(m.sum()) for m in masks) / sum(m.numel() for m in masks),
    }


def _graphs(job: Job) -> int:
    """Count the compiled graphs, since a step that compiles another is not timed."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"] if job["compiled"] else 0


def _batches(job: Job) -> list[Any]:
    return job["batches"]["grouped" if job["tuned"] else "shuffled"]


def _own_loss(model: Any, batch: Inputs) -> torch.Tensor:
    return model(**batch).loss


def _cross_entropy(
    logits: torch.Tensor, labels: torch.Tensor, smoothing: float = 0
) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), labels.flatten(), label_smoothing=smoothing
    )


def _deviation(width: int) -> float:
    """Return the deviation of our random weights, so that the losses can be compared."""
    return math.sqrt(2 / (5 * width))
