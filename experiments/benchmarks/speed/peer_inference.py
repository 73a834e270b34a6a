"""Transformers at work on texts, from the strings to the results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from experiments.benchmarks.speed.peer_setup import DEVICE, Job, loaded
from experiments.benchmarks.speed.timing import grouped, timed

BATCH = 32  # by default. Its pipelines would take one text at a time, which is slower


@torch.inference_mode()
def predict(job: Job) -> Job:
    model = loaded(transformers.AutoModelForSequenceClassification, job)
    return _over_texts(job, lambda batch: model(**batch).logits.float().softmax(-1))


@torch.inference_mode()
def embed(job: Job) -> Job:
    model = loaded(transformers.AutoModel, job)

    def pooled(batch: Any) -> torch.Tensor:
        vectors = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        return torch.nn.functional.normalize(vectors.sum(1).float())

    return _over_texts(job, pooled)


@torch.inference_mode()
def predict_once(job: Job) -> Job:
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    model = loaded(transformers.AutoModelForSequenceClassification, job)
    logits = model(**tokenizer(job["texts"], return_tensors="pt").to(DEVICE)).logits
    return {"outputs": logits.softmax(-1).tolist()}


def _over_texts(job: Job, forward: Callable[[Any], torch.Tensor]) -> Job:
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    forward = torch.compile(forward, dynamic=True) if job["compiled"] else forward

    def run(texts: Sequence[str]) -> torch.Tensor:
        ids = tokenizer(texts, return_token_type_ids=False, return_attention_mask=False).input_ids
        batches: Sequence[Sequence[int]] = grouped(list(map(len, ids)))
        if not job["tuned"]:
            batches = [range(len(texts))[at : at + BATCH] for at in range(0, len(texts), BATCH)]
        inputs = (_padded([ids[index] for index in some]) for some in batches)
        outputs = torch.cat([forward(batch).cpu() for batch in inputs])
        return outputs[torch.tensor([index for some in batches for index in some]).argsort()]

    # Tuned, it warms up on every shape, as we do.
    return timed(run, job, warm_on=None if job["tuned"] else 256)


def _padded(rows: Sequence[list[int]]) -> dict[str, torch.Tensor]:
    """Pad the rows with 0, which is the padding token of these models."""
    longest = max(map(len, rows))
    ids = torch.tensor([row + [0] * (longest - len(row)) for row in rows], device=DEVICE)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def continue_text(job: Job) -> Job:
    numbers = _generate(
        job, loaded(transformers.AutoModelForCausalLM, job), "left", len(job["texts"])
    )
    return numbers | {"rate": numbers["rate"] * job["new_tokens"]}


def translate(job: Job) -> Job:
    model = loaded(transformers.AutoModelForSeq2SeqLM, job)
    return _generate(job, model, "right", 16 if job["tuned"] else 8)


@torch.inference_mode()
def _generate(job: Job, model: Any, side: str, size: int) -> Job:
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"], padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"max_new_tokens": job["new_tokens"], "num_beams": job.get("beams", 1)}
    if job["compiled"]:
        model.forward, options["cache_implementation"] = torch.compile(model.forward), "static"

    def run(texts: Sequence[str]) -> list[str]:
        ordered, found = sorted(texts, key=len) if job["tuned"] else texts, {}
        for some in (ordered[at : at + size] for at in range(0, len(texts), size)):
            inputs = tokenizer(some, padding=True, return_tensors="pt").to(DEVICE)
            ids = model.generate(**inputs, **options, do_sample=False)
            new = ids if model.config.is_encoder_decoder else ids[:, inputs.input_ids.shape[1] :]
            found |= zip(some, tokenizer.batch_decode(new, skip_special_tokens=True), strict=True)
        return [found[text] for text in texts]

    return timed(run, job, warm_on=None if job["tuned"] else size)
