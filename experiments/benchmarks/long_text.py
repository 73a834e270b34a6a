"""ModernBERT-base embeds one long text: its time and peak memory, by the text's length.

python -m experiments.benchmarks.long_text
"""

import multiprocessing
import resource
import time
from typing import Any

import nlm_jax
from experiments.results import record

MODEL, LENGTHS = "answerdotai/ModernBERT-base", (1024, 2048, 4096, 8192)


def measure(length: int) -> dict[str, Any]:
    model, text = nlm_jax.load(MODEL), " word" * (length - 2)
    assert len(model.tokenizer.encode(text)) == length
    began = time.perf_counter()
    vectors = model.embed(text, settings={"embed.pooling": "none"})
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"tokens": len(vectors), "seconds": seconds, "peak_mib": peak / 2**10}


if __name__ == "__main__":
    # Each length gets a new process, since a peak of memory is that of the whole process.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        texts = pool.map(measure, LENGTHS, chunksize=1)
    record("benchmark-long-text", {"model": MODEL, "texts": texts})
