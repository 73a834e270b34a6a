"""Transformers as most people use it, and PyTorch compiled and with batches grouped by length."""

import gc
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers
import torch
import transformers

from experiments.benchmarks.accelerator.cases import LEARNING_RATE, LORA_RANK, Case
from experiments.benchmarks.accelerator.timing import PASSES, Clock, timed

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
TOKENS_AT_ONCE = 2**15  # in a batch of tuned prediction, as in ours
Example = dict[str, Any]


def run(case: Case, folder: Path, precision: str, is_tuned: bool, platform: str) -> dict[str, Any]:
    if DEVICE.type != platform:
        raise RuntimeError(
            f"PyTorch does not see the {platform} device. Install its build for that."
        )
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, is_halved = _load(case, folder, precision), precision == "bfloat16"
    if case.trains:
        return (_tuned_training if is_tuned else _trainer)(case, model, is_halved)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    with torch.no_grad():
        return (_decode if case.new_tokens else _predict)(case, model, tokenizer, is_tuned)


def _load(case: Case, folder: Path, precision: str) -> Any:
    """Load the model. Weights that are trained stay in float32, as ours do."""
    kind = transformers.AutoModelForCausalLM
    if case.job in ("classify", "predict"):
        kind = transformers.AutoModelForSequenceClassification
    dtype = "float32" if case.job in ("classify", "lm") else precision
    model = kind.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa").to(DEVICE)
    model.config.use_cache = not case.trains
    if case.job != "lora":
        return model
    import peft

    lora = {"r": LORA_RANK, "lora_alpha": LORA_RANK, "target_modules": ["q_proj", "v_proj"]}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora))


def _examples(case: Case) -> list[Example]:
    ids = list(map(torch.from_numpy, case.token_ids()))
    labels = map(torch.tensor, case.labels()) if case.job == "classify" else ids
    return [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)]


def _padded(rows: Sequence[torch.Tensor], side: str = "right") -> dict[str, torch.Tensor]:
    ids = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_side=side)
    # No text has the id 0. Full rows get no mask, which lets PyTorch take its fastest kernel.
    return {"input_ids": ids} | ({} if ids.all() else {"attention_mask": (ids != 0).long()})


def _collated(examples: Sequence[Example]) -> dict[str, torch.Tensor]:
    labels = torch.stack([example["labels"] for example in examples])
    return _padded([example["input_ids"] for example in examples]) | {"labels": labels}


def _on_the_device(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor.to(DEVICE, non_blocking=True) for name, tensor in batch.items()}


def _trainer(case: Case, model: Any, is_halved: bool) -> dict[str, Any]:
    clock = Clock(case)

    class Ticking(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:  # The Trainer has waited for the device to read that.
                clock.tick()

    with TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            per_device_train_batch_size=case.batch_size // case.trainer_parts,
            gradient_accumulation_steps=case.trainer_parts,
            num_train_epochs=PASSES,
            learning_rate=LEARNING_RATE,
            bf16=is_halved,
            use_cpu=DEVICE.type == "cpu",
            logging_strategy="epoch",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model, arguments, _collated, _examples(case), callbacks=[Ticking()]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return clock.measured() | {"sample": trainer.state.log_history[0]["loss"]}


def _tuned_training(case: Case, model: Any, is_halved: bool) -> dict[str, Any]:
    """Train on batches that are on the device already, and wait only at the end of a pass."""
    examples, size = sorted(_examples(case), key=lambda e: len(e["input_ids"])), case.batch_size
    batches = [_collated(examples[at : at + size]) for at in range(0, len(examples), size)]
    batches = random.Random(0).sample(list(map(_on_the_device, batches)), len(batches))
    if case.job == "classify":  # A batch without a mask would be compiled apart.
        batches = [{"attention_mask": torch.ones_like(b["input_ids"])} | b for b in batches]
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer, forward = (
        torch.optim.AdamW(trained, LEARNING_RATE, fused=True),
        _compiled(case, model),
    )

    def one_pass() -> float:
        losses = []
        for batch in batches:
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=is_halved):
                loss = forward(**batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        return torch.stack(losses).mean().item()

    return timed(case, one_pass)


def _compiled(case: Case, model: Any) -> Any:
    """Compile once for all lengths, where they vary."""
    return torch.compile(model, dynamic=case.length is None)


def _encoded(tokenizer: Any, texts: list[str]) -> list[torch.Tensor]:
    return [torch.tensor(encoding.ids) for encoding in tokenizer.encode_batch_fast(texts)]


def _predict(case: Case, model: Any, tokenizer: Any, is_tuned: bool) -> dict[str, Any]:
    texts, forward = case.texts(), _compiled(case, model) if is_tuned else model

    def one_pass() -> float:
        rows, size = _encoded(tokenizer, texts), case.batch_size
        in_order = (range(len(rows))[at : at + size] for at in range(0, len(rows), size))
        groups = list(_by_length(rows) if is_tuned else in_order)
        batches = (_on_the_device(_padded([rows[n] for n in group])) for group in groups)
        scores = torch.cat([forward(**batch).logits for batch in batches]).float().softmax(-1)
        return scores.tolist()[[n for group in groups for n in group].index(0)][1]

    return timed(case, one_pass)


def _by_length(rows: Sequence[torch.Tensor]) -> Iterator[list[int]]:
    waiting = sorted(range(len(rows)), key=lambda n: -len(rows[n]))
    while waiting:
        count = max(1, TOKENS_AT_ONCE // len(rows[waiting[0]]))
        yield waiting[:count]
        del waiting[:count]


def _decode(case: Case, model: Any, tokenizer: Any, is_tuned: bool) -> dict[str, Any]:
    texts, options = case.texts(), {"max_new_tokens": case.new_tokens, "pad_token_id": 0}
    if is_tuned:  # On a GPU, Transformers then compiles each step into a CUDA graph.
        options["cache_implementation"] = "static"

    def one_pass() -> list[str]:
        batch = _on_the_device(_padded(_encoded(tokenizer, texts), side="left"))
        new = model.generate(**batch, do_sample=False, **options)[:, -case.new_tokens :]
        return tokenizer.decode_batch(new.tolist(), skip_special_tokens=False)[0].split()

    return timed(case, one_pass)
