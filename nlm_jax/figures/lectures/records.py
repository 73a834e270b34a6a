"""The results that the experiments recorded."""

import os
from pathlib import Path
from typing import Any

from nlm_jax.errors import NlmError, Unavailable
from nlm_jax.files import read_json

IN_A_WHEEL = Path(__file__).parents[1] / "results"
IN_A_CHECKOUT = Path(__file__).parents[3] / "experiments" / "results"


def recorded(name: str, results: Any) -> tuple[dict[str, Any], str]:
    """From the user's folder if it has that one, else ours; and a sentence that says which."""
    ours = IN_A_WHEEL if IN_A_WHEEL.is_dir() else IN_A_CHECKOUT
    if results is not None and not Path(results).is_dir():
        raise NlmError(f"{results} is not a folder.\nGive the one that holds {name}.json.")
    own = results is not None and Path(results, f"{name}.json").exists()
    if not (path := Path(results if own else ours, f"{name}.json")).exists():
        raise Unavailable(f"No {name}.json has been recorded.\nRun it, and give --results.")
    found = read_json(path)
    where = os.fspath(path) if own else f"the project's {name}.json"
    return (
        found,
        f"The numbers are from {where}, measured on {found['machine']['cpu'].split(',')[0]}.",
    )
