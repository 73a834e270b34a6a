"""Time training, prediction and decoding on one accelerator, beside Transformers on PyTorch.

    python -m experiments.benchmarks.accelerator [CASE ...] [--out FILE] [--small]

It needs no network or data. Run `nlm check` first. The result is written after each measurement.
"""

import argparse
import os
import re
import sys
import time
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from experiments.benchmarks.accelerator.cases import CASES
from experiments.benchmarks.accelerator.worker import Worker
from experiments.results import record
from nlm_jax.cli import startup
from nlm_jax.config.settings import parse_assignments
from nlm_jax.errors import NlmError, first_line

OURS, DEFAULTS, TUNED = SIDES = "nlm_jax", "transformers", "compiled"
OF_THE_WORK = ("data.", "train.batch_", "train.steps", "train.epochs", "train.log_every")
PEERS = ("torch", "transformers", "accelerate", "peft")


def arguments_given() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--out", type=Path, help="the result's file")
    parser.add_argument("--minutes", type=float, default=8, help="what is left then is skipped")
    parser.add_argument("--set", action="append", default=[], help="KEY=VALUE, for our training")
    parser.add_argument("--small", action="store_true", help="try it on tiny models, as on a CPU")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"{unknown[0]} is not one of {', '.join(CASES)}.")
    if arguments.out and not arguments.out.parent.is_dir():
        parser.error(f"The folder {arguments.out.parent} does not exist.")
    if fixed := [key for key in parse_assignments(arguments.set) if key.startswith(OF_THE_WORK)]:
        parser.error(f"{fixed[0]} would change the work that is timed.")
    return arguments


def main() -> None:
    arguments, began = arguments_given(), time.monotonic()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # The Trainer would use them all.
    startup.prepare()  # This keeps compiled programs for the next run, as `nlm` does.
    cases = {name: CASES[name] for name in arguments.cases or CASES}
    cases = {name: case.small() if arguments.small else case for name, case in cases.items()}
    sides, seconds = [side for side in SIDES if side in arguments.sides], 60 * arguments.minutes
    if missing := [name for name in PEERS if not find_spec(name)]:
        print(f"The peers are left out, for lack of {', '.join(missing)}.")
        sides = [side for side in sides if side == OURS]
    # Our side leaves time for the peers, and they get whatever it does not use.
    ours = Worker("ours", began + seconds * (1 if sides == [OURS] else 0.55))
    peers, devices = Worker("peers", began + seconds), ours("describe_devices")
    if devices["platform"] == "cpu" and not arguments.small:
        ours.close()
        sys.exit("JAX sees no accelerator, and a CPU would take hours. Try it with --small.")
    if devices["platform"] == "tpu":  # PyTorch would need another package and another loop.
        sides = [side for side in sides if side == OURS]
    precision = "float32" if devices["platform"] == "cpu" else devices["precision"]
    changes = parse_assignments(arguments.set)
    rows = {
        name: asdict(case) | {"tokens": case.tokens, "sides": {}} for name, case in cases.items()
    }
    result = {"devices": devices, "precision": precision, "settings": changes, "cases": rows}
    kind = re.sub(r"\W+", "-", devices["kind"].lower())
    out = arguments.out or (None if arguments.small else f"benchmark-accelerator-{kind}")

    def measure(side: str, name: str, folder: Path) -> dict[str, Any]:
        try:
            if side == OURS:
                return ours("run", cases[name], folder, precision, changes)
            ours.close()
            return peers("run", cases[name], folder, precision, side == TUNED, devices["platform"])
        except TimeoutError:
            return {"skipped": "out of time"}
        except Exception as error:  # The other measurements are still wanted.
            return {"failed": f"{type(error).__name__}: {first_line(error)}"}

    with TemporaryDirectory() as scratch:
        for model, case in {case.model: case for case in cases.values()}.items():
            ours("write_model", case, Path(scratch, model))
        for side in sides:
            for name, case in cases.items():
                rows[name]["sides"][side] = found = measure(side, name, Path(scratch, case.model))
                print(f"{name:<13} {side:<13} {in_words(found, rows[name]['sides'].get(OURS, {}))}")
                if out:
                    result["seconds"] = time.monotonic() - began
                    record(out, result, PEERS if sides != [OURS] else ())
        ours.close()
        peers.close()
    sys.exit(any("failed" in found for row in rows.values() for found in row["sides"].values()))


def in_words(found: dict[str, Any], ours: dict[str, Any]) -> str:
    if not (speed := found.get("tokens_per_second")):
        return " ".join(f"{outcome}: {reason}" for outcome, reason in found.items())
    line = f"{speed:12,.0f} tokens/s, after {found['warm_up_seconds']:.0f} s of warm-up"
    if found is ours or "tokens_per_second" not in ours:
        return line
    return f"{line}; nlm_jax is {ours['tokens_per_second'] / speed:.2f} times as fast"


if __name__ == "__main__":
    try:
        main()
    except NlmError as error:
        sys.exit(str(error))
    except TimeoutError:
        sys.exit("The time ran out before the models were written. Raise --minutes.")
