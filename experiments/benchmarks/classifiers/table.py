"""Print the recorded benchmark as the table in docs/results.md, with the mean of each set."""

from statistics import mean
from typing import Any

from experiments.benchmarks.classifiers.samples import SETS

Samples = dict[str, dict[str, Any]]  # from a file's name to what each side measured on it


def print_table(samples: Samples) -> None:
    print("| Set | Ours | TF-IDF | Frozen | SetFit | Our seconds | SetFit's | Our ECE | Held |")
    print("|---" * 9 + "|")
    for name, files in SETS.items():
        found = [samples.get(file, {}) for file in files]
        if not all({"ours", "linear", "setfit"} <= sides.keys() for sides in found):
            continue
        ours, setfit = ([sides[side] for sides in found] for side in ("ours", "setfit"))
        linear = [[sides["linear"][kind] for sides in found] for kind in ("tfidf", "frozen")]
        metric = "macro_f1" if ours[0]["headline"]["metric"] == "macro_f1" else "score"
        cells = [f"{100 * mean(r[metric] for r in runs):.1f}" for runs in (ours, *linear, setfit)]
        timed = all(
            a["cpu"] == b["cpu"] and b["seconds"] for a, b in zip(ours, setfit, strict=True)
        )
        cells += [
            f"{mean(r['seconds'] for r in runs):.0f}" if timed else "" for runs in (ours, setfit)
        ]
        cells.append(f"{mean(run['calibration_error'] for run in ours):.3f}")
        held = sum(r["headline"]["low"] <= r[metric] <= r["headline"]["high"] for r in ours)
        print(f"| {name} | {' | '.join(cells)} | {held} of {len(ours)} |")
