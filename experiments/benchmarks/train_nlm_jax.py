"""Our side of the training benchmark: the whole of `nlm train`, from the file to the report."""

import json
import sys
import time
from pathlib import Path

import nlm_jax


def main(job_file: Path) -> None:
    job, began = json.loads(job_file.read_text(encoding="utf-8")), time.perf_counter()
    out = job_file.with_name("run")
    settings = {f"train.{key}": job[key] for key in ("steps", "batch_size", "precision")}
    settings |= {"optim.lr": job["lr"], "data.eval_share": 0, "train.log_every": job["steps"] // 4}
    model = nlm_jax.train(
        "classify", model=job["model"], data=job["data"], out=out, settings=settings
    )
    assert model.results
    last_line = (out / "metrics.jsonl").read_text(encoding="utf-8").splitlines()[-1]
    figures = {
        "examples_per_second": model.results["examples_per_second"],
        "loss_in_last_quarter": json.loads(last_line)["loss"],
        "seconds_in_all": time.perf_counter() - began,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
