"""The peer's side of the training benchmark.

It is the recipe of Transformers' Trainer, in a bare loop that spares it the Trainer's overhead:
batches padded to their longest text, fused AdamW, clipping, and linear warm-up and decay.
"""

import json
import statistics
import sys
import time
from pathlib import Path


def main(job_file: Path) -> None:
    job, began = json.loads(job_file.read_text(encoding="utf-8")), time.perf_counter()
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(job["model"])
    model.to(device).train()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=job["lr"], fused=True)
    steps = job["steps"]
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    seconds, losses, real, padded = [], [], 0, 0
    for batch in job["batches"]:
        texts, labels = zip(*batch, strict=True)
        inputs = tokenizer(list(texts), padding=True, truncation=False, return_tensors="pt")
        real += int(inputs["attention_mask"].sum())
        padded += inputs["attention_mask"].numel()
        start = time.perf_counter()  # tokenising and padding are off its clock
        with torch.autocast(device.type, torch.bfloat16, enabled=job["precision"] == "bfloat16"):
            loss = model(**inputs.to(device), labels=torch.tensor(labels, device=device)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    model.save_pretrained(job_file.with_name("model"))

    figures = {
        "examples_per_second": job["batch_size"] / statistics.mean(seconds[2:]),  # after warm-up
        "loss_in_last_quarter": statistics.mean(losses[-steps // 4 :]),
        "seconds_in_all": time.perf_counter() - began,
        "share_of_real_tokens": real / padded,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
