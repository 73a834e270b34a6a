"""Our side through the command: the arguments of `nlm` for each kind of work."""

from typing import Any

from experiments.benchmarks.breadth.rows import (
    VOCABULARY,
    Job,
    decoding_settings,
    training_settings,
)


def _flags(settings: dict[str, Any]) -> list[str]:
    return [f"--set={key}={value}" for key, value in settings.items()]


def arguments(job: Job) -> list[str]:
    data, out, decoding = f"--data={job.data}", f"--out={job.out}", decoding_settings(job.task)
    match job.work:
        case "train":
            held_out = [] if job.task == "word2vec" else [f"--eval-data={job.held_out}"]
            settings = _flags(training_settings(job.task) | decoding)
            return ["train", job.task, f"--model={job.model}", data, *held_out, out, *settings]
        case "evaluate":
            return ["eval", job.model, data, *_flags(decoding)]
        case "score":
            return ["eval", job.model, data]
        case "predict" | "explain":
            files = f"--input={job.data}", f"--output={job.out}.jsonl"
            more = ["--explain"] if job.work == "explain" else _flags(decoding)
            return ["predict", job.model, *files, *more]
        case "audit":
            return ["audit", job.task, f"--model={job.model}", data, f"{out}.csv"]
        case "export":
            return ["export", job.model, out]
        case "tokenizer":
            return ["tokenizer", "train", job.task, data, f"--vocab-size={VOCABULARY}", out]
    raise ValueError(f"No command does the work {job.work!r}.")
