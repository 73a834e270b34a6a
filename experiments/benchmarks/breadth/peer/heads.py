"""The tasks that Transformers has a head for, with batches grouped by length."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers

from experiments.benchmarks.breadth.inputs import read
from experiments.benchmarks.breadth.peer.examples import KINDS, Rows, classes
from experiments.benchmarks.breadth.rows import NEW_TOKENS, Job, batch_size


def _load(job: Job, **options: Any) -> tuple[Any, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    kind = getattr(transformers, f"AutoModelFor{KINDS[job.task].head}")
    return tokenizer, kind.from_pretrained(job.model, **options)


def _examples(task: str, tokenizer: Any, model: Any, rows: Rows) -> Rows:
    index = {name: number for number, name in model.config.id2label.items()}
    return KINDS[task].examples(tokenizer, rows, index)


def _by_length(examples: Rows, size: int = 32) -> Iterator[Rows]:
    ordered = sorted(examples, key=lambda each: np.size(np.hstack(each["input_ids"])))
    return (ordered[start : start + size] for start in range(0, len(ordered), size))


def _outputs(task: str, tokenizer: Any, model: Any, rows: Rows) -> Iterator[Any]:
    collate = KINDS[task].collator(tokenizer)
    for batch in _by_length(_examples(task, tokenizer, model, rows), batch_size(task)):
        yield model(**collate(batch))


def _generated(tokenizer: Any, model: Any, texts: list[str]) -> Iterator[str]:
    side = "right" if model.config.is_encoder_decoder else "left"
    for batch in _by_length([{"input_ids": ids} for ids in tokenizer(texts).input_ids]):
        inputs = tokenizer.pad(batch, padding_side=side, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=NEW_TOKENS, num_beams=1, do_sample=False)
        yield from tokenizer.batch_decode(ids, skip_special_tokens=True)


@torch.inference_mode()
def _evaluate(task: str, tokenizer: Any, model: Any, rows: Rows) -> None:
    print(np.mean([output.loss for output in _outputs(task, tokenizer, model.eval(), rows)]))
    if task == "translate":
        print(list(_generated(tokenizer, model, [row["source"] for row in rows])))


def train(job: Job) -> None:
    rows = read(job.data)
    names = ["value"] if job.task == "regress" else classes(job.task, rows)
    tokenizer, model = _load(job, **({"id2label": dict(enumerate(names))} if names else {}))
    arguments = transformers.TrainingArguments(
        job.out,
        use_cpu=True,
        save_strategy="no",
        num_train_epochs=1,
        per_device_train_batch_size=batch_size(job.task),
        bf16=job.precision == "bfloat16",
        train_sampling_strategy="group_by_length",
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        KINDS[job.task].collator(tokenizer),
        _examples(job.task, tokenizer, model, rows),
        processing_class=tokenizer,
    )
    trainer.train()
    _evaluate(job.task, tokenizer, model, read(job.held_out))
    trainer.save_model()


def evaluate(job: Job) -> None:
    _evaluate(job.task, *_load(job), read(job.data))


@torch.inference_mode()
def predict(job: Job) -> None:
    (tokenizer, model), rows = _load(job), read(job.data)
    if job.task in ("lm", "translate"):
        texts = [row.get("text") or row["source"] for row in rows]
        print(list(_generated(tokenizer, model, texts)))
    elif job.task == "mlm":
        for batch in _by_length(_examples(job.task, tokenizer, model, rows)):
            inputs = tokenizer.pad(batch, return_tensors="pt")
            logits = model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id]
            print(logits.softmax(-1).topk(5).indices.tolist())
    else:
        for output in _outputs(job.task, tokenizer, model, rows):
            print([logits.argmax(-1).tolist() for logits in output.to_tuple()[1:]])


@torch.inference_mode()
def score(job: Job) -> None:
    tokenizer, model = _load(job)
    texts = [f"{row['prompt']} {choice}" for row in read(job.data) for choice in row["choices"]]
    for batch in _by_length([{"input_ids": ids} for ids in tokenizer(texts).input_ids]):
        inputs = tokenizer.pad(batch, return_tensors="pt")
        logs = model(**inputs).logits[:, :-1].log_softmax(-1)
        chosen = logs.gather(-1, inputs.input_ids[:, 1:, None])[..., 0]
        print((chosen * inputs.attention_mask[:, 1:]).sum(1).tolist())
