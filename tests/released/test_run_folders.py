"""What a release has stored opens, resumes and predicts in every later one."""

import shutil

import jax
import pytest
from numpy.testing import assert_allclose

import nlm_jax
from nlm_jax.files import FORMAT_VERSION, read_json
from tests import helpers
from tests.released import runs


@pytest.fixture(
    params=sorted(path.name.removeprefix("format-") for path in runs.HERE.glob("format-*"))
)
def stored(request, tmp_path, monkeypatch):
    folder = runs.HERE / f"format-{request.param}"
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", runs.RUNS)
def test_a_stored_run_predicts_as_it_did_and_resumes_to_the_same_end(stored, name, tmp_path):
    found, expected = runs.outputs(nlm_jax.load(name)), read_json(stored / "outputs.json")[name]
    assert jax.tree.leaves(found) == pytest.approx(jax.tree.leaves(expected), abs=1e-4)

    run = tmp_path / "copy" / name  # taken back to where a kill after step 3 would have left it
    (run / "results.json").unlink()
    for later in ("model", "checkpoints/6"):
        shutil.rmtree(run / later)
    assert runs.train(name).results["steps"] == 6
    assert (run / "checkpoints/3").exists()
    for line, before in zip(helpers.logged(run), helpers.logged(stored / name), strict=True):
        assert line == pytest.approx(before, rel=1e-3)
    weights = helpers.saved_weights(run)
    for key, before in helpers.saved_weights(stored / name).items():
        if not key.endswith("key.bias"):  # its gradient is rounding alone, which Adam magnifies
            assert_allclose(weights[key], before, atol=1e-3, err_msg=key)


def test_a_later_format_is_refused_by_name_and_left_as_it_is(stored, tmp_path):
    run, later = tmp_path / "copy/encoder", FORMAT_VERSION + 1
    helpers.edit_json(run / "config.json", format_version=later)
    before = helpers.contents(run)
    for use in (nlm_jax.load, runs.train):
        with pytest.raises(nlm_jax.NlmError, match=f"format_version {later}"):
            use("encoder")
    assert helpers.contents(run) == before
