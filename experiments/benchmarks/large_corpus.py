"""The peak memory of `nlm train lm`, from raw text to the report, on a gigabyte of text.

NLM_DATA=... python -m experiments.benchmarks.large_corpus
"""

import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from experiments.results import record

BYTES = 2**30
STEPS = 300


def write_corpus(path: Path) -> None:
    """Write the lines of tinyshakespeare, shuffled again and again."""
    source = Path(os.environ.get("NLM_DATA", ""), "tinyshakespeare/input.txt")
    lines, order = source.read_bytes().splitlines(keepends=True), random.Random(0)
    with path.open("wb") as file:
        while file.tell() < BYTES:
            order.shuffle(lines)
            file.writelines(lines)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        corpus, out = Path(scratch, "corpus.txt"), Path(scratch, "run")
        write_corpus(corpus)
        command = ["train", "lm", f"--data={corpus}", f"--out={out}", f"--set=train.steps={STEPS}"]
        began = time.perf_counter()
        environment = os.environ | {"NLM_CACHE": scratch}
        subprocess.run([sys.executable, "-m", "nlm_jax", *command], env=environment, check=True)
        result = {
            "corpus_bytes": corpus.stat().st_size,
            "cache_bytes": sum(path.stat().st_size for path in Path(scratch).glob("tokens/*/*")),
            "peak_mib": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024,
            "seconds": time.perf_counter() - began,
            "run": json.loads((out / "results.json").read_text(encoding="utf-8")),
        }
    print(result)
    record("benchmark-large-corpus", result)


if __name__ == "__main__":
    main()
