"""The lectures' claims, each put to a test. Run one as `python -m experiments.claims.NAME`."""

import argparse
import os
from pathlib import Path

DATA = Path(os.environ.get("NLM_DATA", ""))
SEEDS = (0, 1, 2)


def runs_folder(description: str | None) -> Path:
    """From the command line. A run that has finished there is not repeated."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="where the runs go")
    (out := parser.parse_args().out / "claims").mkdir(parents=True, exist_ok=True)
    return out
