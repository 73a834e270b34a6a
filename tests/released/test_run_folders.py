"""What a release has stored opens, resumes and predicts in every later one."""

import shutil

import jax
import pytest
from numpy.testing import assert_allclose

import nlm_jax
from nlm_jax.files import FORMAT_VERSION, read_json
from tests import helpers
from tests.released import runs

FORMATS = sorted(path.name.removeprefix("format-") for path in runs.HERE.glob("format-*"))


def formats_with(path):
    return [number for number in FORMATS if (runs.HERE / f"format-{number}" / path).exists()]


@pytest.fixture(params=FORMATS)
def stored(request, tmp_path, monkeypatch):
    folder = runs.HERE / f"format-{request.param}"
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "name"),
    [(number, name) for name in runs.RUNS for number in formats_with(name)],
    indirect=["stored"],
)
def test_a_stored_run_predicts_as_it_did_and_resumes_to_the_same_end(stored, name, tmp_path):
    found, expected = runs.outputs(nlm_jax.load(name)), read_json(stored / "outputs.json")[name]
    assert jax.tree.leaves(found) == pytest.approx(jax.tree.leaves(expected), abs=1e-4)

    run = tmp_path / "copy" / name  # taken back to where a kill after step 3 would have left it
    (run / "results.json").unlink()
    for later in ("model", "checkpoints/6"):
        shutil.rmtree(run / later)
    (run / "folds.npz").unlink(missing_ok=True)
    assert runs.train(name).results["steps"] == 6
    assert (run / "checkpoints/3").exists()
    for line, before in zip(helpers.logged(run), helpers.logged(stored / name), strict=True):
        line.pop("eval_bits_per_byte", None)  # The stored runs were logged without it.
        assert line == pytest.approx(before, rel=1e-3)
    weights = helpers.saved_weights(run)
    for key, before in helpers.saved_weights(stored / name).items():
        if not key.endswith("key.bias"):  # its gradient is rounding alone, which Adam magnifies
            assert_allclose(weights[key], before, atol=1e-3, err_msg=key)


@pytest.mark.parametrize("stored", formats_with("lora"), indirect=True)
def test_a_stored_adapter_predicts_as_its_merged_model_did(stored):
    found = runs.outputs(nlm_jax.load("lora/adapter"))
    expected = read_json(stored / "outputs.json")["lora"]
    assert jax.tree.leaves(found) == pytest.approx(jax.tree.leaves(expected), abs=1e-4)


@pytest.mark.parametrize("stored", formats_with("fit"), indirect=True)
def test_a_stored_run_of_fit_resumes_to_the_same_end(stored, tmp_path, capsys):
    (tmp_path / "copy/fit/results.json").unlink()
    shutil.rmtree("fit/checkpoints/6")
    assert runs.fit() == pytest.approx(read_json(stored / "outputs.json")["fit"], abs=1e-4)
    assert "Resuming from step 3" in capsys.readouterr().err


def test_a_later_format_is_refused_by_name_and_left_as_it_is(stored, tmp_path):
    run, later = tmp_path / "copy/encoder", FORMAT_VERSION + 1
    helpers.edit_json(run / "config.json", format_version=later)
    before = helpers.contents(run)
    for use in (nlm_jax.load, runs.train):
        with pytest.raises(nlm_jax.NlmError, match=f"format_version {later}"):
            use("encoder")
    assert helpers.contents(run) == before
