"""No command destroys its input, reads back its output, or shares what is private."""

import os
import pickle
import shutil
import subprocess

import pytest

import nlm_jax
from nlm_jax import files
from tests import helpers


def test_an_audit_neither_replaces_its_input_nor_reads_its_output(
    tiny_bert, reviews, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(reviews, "a.csv")
    command = "audit", "classify", "--model", tiny_bert, "--data", "*.csv", "--set=mesh.data=1"
    refused = helpers.nlm(*command, "--out", "a.csv", "--overwrite")
    assert "also the input" in refused.stderr
    assert (tmp_path / "a.csv").read_bytes() == reviews.read_bytes()
    first, second = helpers.nlm(*command), helpers.nlm(*command)
    assert "of 200 rows" in second.stderr and first.stdout == second.stdout
    assert helpers.shown("classify", "*.csv")["rows"] == 200


def test_only_its_user_can_read_the_token_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NLM_CACHE", str(tmp_path / "cache"))
    (tmp_path / "story.txt").write_text(helpers.story(20))
    nlm_jax.load(helpers.RELEASED / "format-2/decoder").evaluate(tmp_path / "story.txt")
    entries = [path for path in (tmp_path / "cache").rglob("*") if path.suffix != ".lock"]
    assert any(path.name == "ids" for path in entries)
    assert [path for path in entries if path.stat().st_mode & 0o077] == []


def test_what_is_meant_to_be_shared_names_no_local_path(tiny_bert, reviews, tmp_path):
    base = shutil.copytree(tiny_bert, tmp_path / "secret-project/base")
    (base / "tokenizer_config.json").write_text(f'{{"name_or_path": "{base}"}}')
    run, settings = base.with_name("run"), {"train.steps": 2, "train.lora_rank": 2}
    model = helpers.train(base, reviews, run, settings)
    model.attention("a film").save(tmp_path / "view.html")
    model.explore("a film").save(tmp_path / "explorer.html")
    shared = helpers.contents(run / "model") | helpers.contents(run / "adapter")
    shared |= {page: page.read_bytes() for page in tmp_path.glob("*.html")}
    shared["pickle"] = pickle.dumps(model)
    assert [name for name, contents in shared.items() if b"secret-project" in contents] == []
    moved = nlm_jax.load(shutil.move(run / "adapter", tmp_path / "moved"))
    assert moved("a film")["scores"] == pytest.approx(model("a film")["scores"], abs=1e-5)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_huge_text_is_tokenised_only_as_far_as_it_is_read(trained, side, monkeypatch):
    tokenizer, text = nlm_jax.load(trained).tokenizer.truncating(side), helpers.story(2000)
    whole, sizes, cut = tokenizer.encode(text), [], type(tokenizer)._encode_cut

    def spy(self, texts, max_length):
        sizes.append(len(texts[0]))
        return cut(self, texts, max_length)

    monkeypatch.setattr(type(tokenizer), "_encode_cut", spy)
    kept = whole[1:31] if side == "right" else whole[-31:-1]
    assert tokenizer.batch([text * 80], max_length=32)["ids"][0, 1:-1].tolist() == kept
    assert max(sizes) < len(text)


def test_a_kill_while_a_folder_is_removed_leaves_no_half_of_it(tmp_path, monkeypatch):
    def killed(folder):
        (folder / "config.json").unlink()
        raise KeyboardInterrupt

    kept = shutil.copytree(helpers.RELEASED / "format-2/decoder/model", tmp_path / "6")
    monkeypatch.setattr(shutil, "rmtree", killed)
    with pytest.raises(KeyboardInterrupt):
        files.remove(kept)
    assert not kept.exists()


@pytest.mark.slow
@pytest.mark.parametrize("room", [3, 40])
def test_a_workbook_on_a_full_disk_gives_one_message(trained, reviews, tmp_path, room):
    command = [
        *("bash", "-c", f'ulimit -f {room} && exec "$@"', "bash"),
        *helpers.NLM,
        "predict",
        trained,
        "--input",
        reviews,
        "--output",
        tmp_path / "a.xlsx",
    ]
    result = subprocess.run(
        command,
        env={key: value for key, value in os.environ.items() if "COMPILATION_CACHE" not in key},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "Free some space" in result.stderr
    assert "Traceback" not in result.stderr and list(tmp_path.iterdir()) == []
