"""The three programs that the manual shows: they run, and others open what they save."""

import ast
import json
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from numpy.testing import assert_allclose

import nlm_jax
from tests import helpers

ROOT = Path(__file__).parent.parent
PROGRAMS = ("own_gpt", "distill", "dpo")


def run(name, monkeypatch, *arguments):
    path = str(ROOT / f"experiments/{name}.py")
    monkeypatch.setattr(sys, "argv", [path, *map(str, arguments)])
    return runpy.run_path(path)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_short_public_and_in_the_manual(name):
    code = (ROOT / f"experiments/{name}.py").read_text(encoding="utf-8")
    assert code.count("\n") < 60
    assert f"```python\n{code}```" in (ROOT / "docs/own-models.md").read_text(encoding="utf-8")
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("nlm_jax"):
            assert node.module == "nlm_jax"
            assert {each.name for each in node.names} <= set(nlm_jax.__all__)
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")


@pytest.mark.slow
def test_a_gpt_from_the_ops_trains_on_a_mesh_and_is_loaded_again(tmp_path, monkeypatch, capsys):
    (text := tmp_path / "story.txt").write_text("ROMEO: the film was fine.\n" * 100)
    names = run("own_gpt", monkeypatch, text, tmp_path / "gpt", 30)
    trained, model = names["trained"], names["model"]
    assert dict(trained.tokens[...].sharding.mesh.shape) == {"data": 2, "fsdp": 2, "tensor": 1}
    assert trained.tokens[...].addressable_shards[0].data.shape[1] == 64
    assert not np.allclose(trained.skips[...], 1)
    inputs = names["batches"](0)["inputs"]
    assert_allclose(*(helpers.run(m, *inputs.values()) for m in (model.module, trained)), atol=1e-4)
    assert model("ROMEO:")["text"].startswith(" the film was fine.\nROMEO:")


@pytest.mark.slow
@pytest.mark.peer
@pytest.mark.hub
def test_the_student_has_half_the_depth_and_opens_in_transformers(tmp_path, monkeypatch):
    import transformers

    (lines := tmp_path / "lines.txt").write_text("\n".join(t for t, _ in helpers.reviews(60)))
    names = run("distill", monkeypatch, lines, tmp_path / "student", 8)
    trained, rows = names["trained"], names["batches"](0)
    weights = (jax.tree.leaves(m) for m in (trained.teacher, names["minilm"].encoder))
    jax.tree.map(np.testing.assert_array_equal, *weights)
    pairs = trained, names["Distillation"](names["minilm"].encoder)
    after, before = (jax.jit(names["loss"])(pair, rows, None)[0] for pair in pairs)
    assert after < before

    peer = transformers.AutoModel.from_pretrained(tmp_path / "student")
    batch = transformers.AutoTokenizer.from_pretrained(tmp_path / "student")(
        ["a great film"], return_tensors="pt"
    )
    assert peer.config.num_hidden_layers == 3
    ours = helpers.run(trained.student, batch["input_ids"].numpy())
    assert_allclose(peer(**batch).last_hidden_state.detach(), ours, atol=1e-4)


@pytest.mark.slow
@pytest.mark.peer
@pytest.mark.hub
def test_dpo_stores_only_an_adapter_which_peft_loads(tmp_path, monkeypatch):
    import peft
    import torch

    pair = {"prompt": "The film was", "chosen": " great fun", "rejected": " dull"}
    (path := tmp_path / "pairs.jsonl").write_text(f"{json.dumps(pair)}\n" * 4)
    names = run("dpo", monkeypatch, path, tmp_path / "run", 4)
    first, *_, last = helpers.logged(tmp_path / "run")
    assert first["loss"] == pytest.approx(np.log(2), abs=1e-4)
    assert last["loss"] < first["loss"]

    checkpoint = tmp_path / "run/checkpoints/4"
    for item in ("parameters", "optimizer"):
        stored = ocp.PyTreeCheckpointHandler().metadata(epath.Path(checkpoint / item))
        arrays = set(stored.tree) - {"count"}
        assert arrays
        assert all("policy." in name and name.endswith((".a", ".b")) for name in arrays)
    assert sum(map(len, helpers.contents(checkpoint).values())) < 2e6  # The base has 328 MB.

    peer = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/adapter")
    ids = np.array([names["base"].tokenizer.encode("The film was great")])
    theirs = peer(torch.tensor(ids)).logits.detach()
    assert_allclose(theirs, helpers.run(names["trained"].policy, ids), atol=2e-3)
    assert not np.allclose(theirs, helpers.run(names["trained"].reference, ids), atol=2e-2)
