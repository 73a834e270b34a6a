"""The docs' examples run, and their tables cover what there is."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import nlm_jax
from nlm_jax.config.experiment_files import read_experiment, read_sweep
from nlm_jax.config.presets import ALL_PRESETS
from nlm_jax.config.settings import KEYS
from nlm_jax.hub.architectures import PUBLISHED
from nlm_jax.parameters import split_parameters
from tests import examples, helpers

ROOT = Path(__file__).parent.parent
NOT_AT_HAND = ("tatoeba", "mnli", "qqp", "qnli", "squad", "swag")  # made by a script, or large


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.report
@pytest.mark.parametrize(
    "name",
    [
        "../README",
        "fine-tuning",
        "classifiers",
        pytest.param("life-cycle", marks=pytest.mark.onnx),
        "generation",
        "python",
        "tokenizers",
        "embeddings",
        "bert",
        "models",
        "scaling",
        "experiments",
        "looking-inside",
        "divergence",
        "trusting",
        "scikit-learn",
        pytest.param("shipping", marks=pytest.mark.onnx),
        "extending",
        "before-transformers",
        "teaching",
        "figures",
    ],
)
def test_a_guides_examples_run(name, tiny_bert, reviews, tmp_path, monkeypatch):
    blocks = examples.blocks_in(page(f"docs/{name}.md"))
    assert blocks
    examples.run(blocks, tiny_bert, reviews, tmp_path, monkeypatch)


KILLED_AT_150 = """
import os, numpy as np
draws = np.random.default_rng
np.random.default_rng = lambda step: os.kill(os.getpid(), 9) if step == 150 else draws(step)
"""


@pytest.mark.slow
def test_the_guide_to_fit_is_killed_and_resumes_to_identical_weights(tmp_path, monkeypatch, capsys):
    def run(folder):
        monkeypatch.chdir(folder)
        exec(code, names := {})
        return split_parameters(names["trained"])[1]

    (code,) = re.findall(r"```python\n(.*?)```", page("docs/fit.md"), re.DOTALL)
    (cut := tmp_path / "cut").mkdir()
    assert subprocess.run([sys.executable, "-c", KILLED_AT_150 + code], cwd=cut).returncode == -9
    whole, resumed = run(tmp_path), run(cut)
    assert "Resuming from step 100" in capsys.readouterr().err
    jax.tree.map(np.testing.assert_array_equal, resumed, whole)
    assert whole["layers.0.kernel"].addressable_shards[0].data.shape == (8, 16)
    first, *_, last = helpers.logged(cut / "runs/muon")
    assert last["loss"] < first["loss"] / 2


def test_every_key_and_public_name_is_documented():
    assert [key for key in KEYS if f"`{key}`" not in page("docs/commands.md")] == []
    names = [*nlm_jax.ops.__all__, *nlm_jax.layers.__all__, *nlm_jax.models.__all__]
    assert [name for name in names if f"`{name}`" not in page("docs/python.md")] == []
    zoo = page("docs/models.md") + page("docs/before-transformers.md")
    assert [name for name in (*ALL_PRESETS, *PUBLISHED) if f"`{name}`" not in zoo] == []


def test_a_users_attention_and_task_take_under_fifty_lines():
    code, *_ = re.findall(r"```python\n(.*?)```", page("docs/extending.md"), re.DOTALL)
    assert code.count("\n") < 50


def test_links_lead_to_files_and_headings():
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"(?ms)^```.*?^```", "", page(path))
        for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", prose):
            file = path.parent / (target or path.name)
            assert file.exists(), (path.name, target)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", page(file).lower())
                anchors = {re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings}
                assert anchor in anchors, (path.name, target, anchor)


@pytest.mark.data
@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("experiments/**/*.toml")), ids=lambda path: path.stem
)
def test_an_experiment_names_known_keys_and_files(path):
    config = read_sweep(path)[0] if path.parent.name == "sweeps" else read_experiment(path)
    source = config.data.train
    if path.stem not in NOT_AT_HAND:
        assert all(
            Path(name).is_file() for name in ([source] if isinstance(source, str) else source)
        )
