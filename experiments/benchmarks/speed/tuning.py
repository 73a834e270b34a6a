"""Find out where torch.compile helps the peer. That takes minutes a row, so it is recorded.

NLM_DATA=... python -m experiments.benchmarks.speed.tuning [ROW]...
"""

import subprocess
import sys
from typing import Any

from experiments.benchmarks.speed.rows import ROWS
from experiments.benchmarks.speed.running import Side, precisions, prepared, run
from experiments.results import record, recorded

RESULT = "benchmark-peer-tuning"


def compiling_helps(name: str) -> bool:
    tried = recorded(RESULT)["rows"][name]
    return bool(tried["compiled"].get("rate", 0) > tried["eager"]["rate"])


def _trial(name: str) -> dict[str, Any]:
    found = {}
    with prepared(name) as job:
        for kind in ("eager", "compiled"):
            side = Side(tuned=True, compiled=kind == "compiled", precision=precisions()[-1])
            try:
                found[kind] = {k: v for k, v in run(name, side, job).items() if k != "outputs"}
            except subprocess.CalledProcessError:
                found[kind] = {"failed": True}
            print(name, kind, found[kind], flush=True)
    return found


if __name__ == "__main__":
    for row in sys.argv[1:] or [name for name in ROWS if len(ROWS[name].targets) > 1]:
        rows = recorded(RESULT).get("rows", {}) | {row: _trial(row)}
        record(RESULT, {"rows": rows}, peers=("torch", "transformers"))
