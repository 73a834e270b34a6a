"""One side's process. It prints its numbers as JSON.

python -m experiments.benchmarks.speed.side JOB.json OPTIONS
"""

import importlib
import json
import sys
from pathlib import Path

if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")) | json.loads(sys.argv[2])
    if job["ours"] and job["work"].endswith("_once"):
        from nlm_jax.cli import startup

        startup.prepare()  # as the command does, before anything imports JAX
    theirs = "peer_training" if "lr" in job else "peer_inference"
    theirs = "peer_deployed" if job["deployed"] else theirs
    side = importlib.import_module(f"{__package__}.{'ours' if job['ours'] else theirs}")
    print(json.dumps(getattr(side, job["work"])(job)))
