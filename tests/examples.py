"""Running the code blocks of a page, on tiny models and files under the names that it uses."""

import json
import re
import shlex
import shutil
from pathlib import Path

from tests import helpers

ROOT = Path(__file__).parent.parent
BRIEF = ["--set=train.steps=2", "--set=mesh.data=1"]
NARROW = ["--set=model.layers=1", "--set=model.width=32", "--set=model.heads=2"]
FROM_PRESETS = ("lm", "translate", "denoise")
WRITERS = {
    "openai-community/gpt2": "decoder",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "decoder",
    "google-t5/t5-small": "encoder-decoder",
}


def blocks_in(page):
    return re.findall(r"```(sh|python|toml)\n(.*?)```", page, re.DOTALL)


def run(blocks, tiny_bert, reviews, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NLM_DATA", raising=False)
    for model in ("google-bert/bert-base-uncased", helpers.MINILM):  # folders win over hub names
        shutil.copytree(tiny_bert, model)
    for model, family in WRITERS.items():
        shutil.copytree(ROOT / f"tests/released/format-1/{family}/model", model)
    for data in ("reviews.csv", "test.csv"):
        shutil.copy(reviews, data)
    Path("banking77").mkdir()
    for seed, part in enumerate(("train", "test")):
        intents = [(text, f"{label}_transfer") for text, label in helpers.reviews(260, seed)]
        helpers.write_csv(Path(f"banking77/{part}.csv"), [("text", "label"), *intents])
    stars = [(text, 5 if label == "positive" else 1) for text, label in helpers.reviews(40)]
    helpers.write_csv(Path("stars.csv"), [("text", "stars"), *stars])
    for data in ("pairs.tsv", "test.tsv"):
        Path(data).write_text("".join(f"{t}\t{t[::-1]}\n" for t, _ in helpers.reviews(40)))
    Path("similar.tsv").write_text("film\tbook\t8\nfilm\tvery\t1\n")
    for data, lines in {"book.txt": 100, "other.txt": 10, "sources.txt": 2}.items():
        Path(data).write_text(helpers.story(lines))
    Path("exercise.txt").write_text("aab baac aab baac caaba aac\n")
    Path("names.conll").write_text("a O\nfilm B-THING\n\nthe O\nbook B-THING\n\n" * 4)
    records = {
        "questions": {"question": "it", "context": "a film", "answer": "film"},
        "endings": {"prompt": "it", "choices": ["is", "was"], "label": 1},
    }
    for stem, record in records.items():
        Path(f"{stem}.jsonl").write_text(f"{json.dumps(record)}\n" * 4)
    for language, code in blocks:
        if language == "toml":
            Path("rates.toml").write_text(code)
            continue
        if language == "python":
            exec(code, {})
            continue
        for line in re.split(r"\n+| && ", code.strip()):
            # CI runs the set-up and the demo from a wheel, and tests/figures draws them all.
            if line.startswith(("python3 ", ".venv/", "nlm figure all")):
                continue
            brief = BRIEF if line.startswith(("nlm train ", "nlm sweep ", "nlm distill ")) else []
            if line.startswith(tuple(f"nlm train {task} --data" for task in FROM_PRESETS)):
                brief = NARROW + BRIEF
            brief = [flag for flag in brief if flag.split("=")[1] not in line]
            result = helpers.nlm(*shlex.split(line)[1:], *brief)
            assert result.exit_code == 0, result.stderr
