"""What is timed, and the ratios that are aimed at."""

from typing import Any, NamedTuple

BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
BERT_BASE = "google-bert/bert-base-uncased"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDER = {"model": MINILM, "onnx": "Xenova/all-MiniLM-L6-v2"}
GPT2 = "openai-community/gpt2"
T5 = "google-t5/t5-small"


class Row(NamedTuple):
    work: str  # the name of a function in jobs.py, and of one on each side
    unit: str  # of the rate, a second
    targets: tuple[float, ...]  # against the peer's defaults, the tuned peer and a deployed one
    job: dict[str, Any]


def _fine_tuning(model: str, data: str, steps: int, lr: float, held_out: int) -> dict[str, Any]:
    names = "model", "data", "steps", "lr", "held_out", "batch_size"
    return dict(zip(names, (model, data, steps, lr, held_out, 32), strict=True))


ROWS = {
    "bert-base-sst2": Row(
        "fine_tune", "examples", (3, 1.3), _fine_tuning(BERT_BASE, "SST-2", 10, 3e-5, 64)
    ),
    "bert-tiny-sst2": Row(
        "fine_tune", "examples", (3, 1.3), _fine_tuning(BERT_TINY, "SST-2", 400, 3e-4, 872)
    ),
    "minilm-mrpc": Row(
        "fine_tune", "examples", (2, 1.2), _fine_tuning(MINILM, "MRPC", 16, 7e-5, 128)
    ),
    "predict": Row("predict", "texts", (2.5, 1.2), {"model": MINILM, "texts": 10_000}),
    "embed": Row("embed", "texts", (2.5, 1.2, 1), EMBEDDER | {"texts": 10_000}),
    "embed-one": Row("embed", "texts", (1, 1, 1), EMBEDDER | {"texts": 800, "singly": True}),
    "nanogpt": Row("train_lm", "windows", (1.5, 1.2), {"steps": 200, "batch_size": 12, "lr": 1e-3}),
    "multi30k": Row(
        "train_translator", "pairs", (1.5, 1.2), {"steps": 25, "batch_size": 96, "lr": 1e-3}
    ),
    "gpt2-batch-1": Row("continue_text", "tokens", (2, 1.3, 1), {"model": GPT2, "prompts": 1}),
    "gpt2-batch-8": Row("continue_text", "tokens", (2, 1.3, 1), {"model": GPT2, "prompts": 8}),
    "t5-beams": Row("translate", "sentences", (2, 1.3), {"model": T5, "texts": 32, "beams": 4}),
    "process-predict": Row("predict_once", "processes", (1,), {"model": BERT_BASE}),
    "process-train": Row("train_once", "processes", (1,), {"model": BERT_TINY, "lr": 3e-4}),
}
