"""Train a translator that has never seen the lecture's sentence, and ask it for that sentence.

NLM_DATA=... python -m experiments.tatoeba
"""

import argparse
import csv
import os
import random
from pathlib import Path

from experiments.run import run

QUESTION = "Where is the library?"
HIDDEN = ("where is the library", "where's the library", "dónde está la biblioteca")
MOST_WORDS = 6  # in the English sentence
HELD_OUT = 1000  # English sentences for validation, and as many for the test


def write_splits(pairs_file: Path, folder: Path) -> None:
    """All the translations of an English sentence go to one split."""
    lines = pairs_file.read_text(encoding="utf-8").splitlines()
    pairs = [line.split("\t")[:2] for line in lines if not any(h in line.lower() for h in HIDDEN)]
    pairs = [pair for pair in pairs if len(pair[0].split()) <= MOST_WORDS]
    sources = sorted({source for source, _ in pairs})
    random.Random(0).shuffle(sources)
    splits = {
        "test": set(sources[:HELD_OUT]),
        "val": set(sources[HELD_OUT : 2 * HELD_OUT]),
        "train": set(sources[2 * HELD_OUT :]),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, chosen in splits.items():
        with (folder / f"{name}.tsv").open("w", encoding="utf-8", newline="") as file:
            rows = [("english", "spanish"), *(pair for pair in pairs if pair[0] in chosen)]
            csv.writer(file, delimiter="\t").writerows(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="where the run goes")
    out = parser.parse_args().out
    data = out / "tatoeba-data"
    write_splits(Path(os.environ.get("NLM_DATA", ""), "tatoeba_en_es/spa.txt"), data)
    experiment = Path(__file__).with_suffix(".toml")
    run(experiment, out, test=[data / "test.tsv"], ask=[QUESTION], data_root=data)
