"""The time and peak memory of `nlm train` and `nlm predict`, on some rows and on ten times as many.

NLM_DATA=... python -m experiments.benchmarks.growth
"""

import itertools
import os
import sys
import tempfile
from pathlib import Path

from experiments.benchmarks.speed.rows import BERT_TINY
from experiments.benchmarks.speed.running import measured
from experiments.results import record

ROWS = {"train": 6_000, "predict": 30_000}


def write_rows(path: Path, count: int) -> Path:
    """Write SST-2's rows, again and again."""
    source = Path(os.environ.get("NLM_DATA", ""), "glue/SST-2/train.tsv")
    header, *rows = source.read_bytes().splitlines(keepends=True)
    with path.open("wb") as file:
        file.writelines(itertools.chain([header], itertools.islice(itertools.cycle(rows), count)))
    return path


def costs(command: str, rows: int, scratch: Path) -> dict[str, float]:
    data, run = write_rows(scratch / "rows.tsv", rows), scratch / f"run-{ROWS['train']}"
    if command == "train":
        flags = ["classify", f"--model={BERT_TINY}", f"--data={data}", "--set=train.epochs=1"]
        flags += ["--set=train.recipe=plain", f"--out={scratch}/run-{rows}"]
    else:
        flags = [str(run), f"--input={data}", f"--output={scratch}/predictions-{rows}.csv"]
    empty_cache = {"NLM_CACHE": str(scratch / f"cache-{command}-{rows}")}
    _, found = measured([sys.executable, "-m", "nlm_jax", command, *flags], empty_cache)
    return {"rows": rows} | found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        result = {
            c: [costs(c, n, Path(folder)) for n in (few, 10 * few)] for c, few in ROWS.items()
        }
    print(result)
    record("benchmark-growth", result)
