import pytest

from nlm_jax import NlmError
from nlm_jax.config.experiment_files import read_experiment
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import apply


def test_typed_values_become_their_keys_types():
    config = apply(
        RunConfig("classify"),
        {
            "optim.lr": "3e-4",
            "train.epochs": "0.5",
            "train.precision": "auto",
            "train.class_weights": "{spam = 3}",
            "data": {"text": '["a", 2]', "label": "007", "header": "false"},
        },
    )
    assert (config.optim.lr, config.train.epochs, config.train.precision) == (3e-4, 0.5, None)
    assert config.train.class_weights == {"spam": 3.0}
    assert (config.data.text, config.data.label, config.data.header) == (("a", "2"), "007", False)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("train.epoch", 1, "Did you mean train.epochs"),
        ("train.lr", 1, "Did you mean optim.lr"),
        ("train.batch_size", "0", "a whole number from 1 up"),
        ("train.batch_size", 1.5, "a whole number"),
        ("train.steps", True, "a whole number"),
        ("optim.lr", "nan", "a number above 0"),
        ("model.dropout", 1, "under 1"),
        ("data.encoding", "klingon", "an encoding, such as utf-8"),
        ("train.precision", "half", "float32 or bfloat16, or auto"),
        ("train.class_weights", "{a = -1}", "none, rare or balanced, or a table"),
    ],
)
def test_a_wrong_key_or_value_is_refused_with_what_would_do(key, value, message):
    with pytest.raises(NlmError, match=message):
        apply(RunConfig("classify"), {key: value})


def test_an_experiments_paths_start_at_the_data_root(tmp_path, monkeypatch):
    path = tmp_path / "run.toml"
    path.write_text('task = "regress"\r\n[data]\r\ntrain = "a.csv"\r\n', encoding="utf-8-sig")
    monkeypatch.setenv("NLM_DATA", str(tmp_path / "usual"))
    assert read_experiment(path).data.train == str(tmp_path / "usual/a.csv")
    assert read_experiment(path, tmp_path).data.train == str(tmp_path / "a.csv")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_an_experiment_saved_on_windows_reads_once_it_is_in_utf_8(tmp_path, encoding):
    text = "task = 'lm'\r\n[data]\r\ntrain = 'mes données\\train.txt'\r\n"
    (path := tmp_path / "run.toml").write_bytes(text.encode(encoding))
    with pytest.raises(NlmError, match="Save it as UTF-8"):
        read_experiment(path)
    path.write_bytes(text.encode("utf-8-sig"))
    assert read_experiment(path, tmp_path).data.train == str(tmp_path / "mes données/train.txt")


@pytest.mark.parametrize("written", [r"data\train.txt", r"C:\Users\a.txt"])
def test_a_backslash_between_double_quotes_is_explained(tmp_path, written):
    (path := tmp_path / "run.toml").write_text(f'task = "lm"\ndata.train = "{written}"')
    with pytest.raises(NlmError, match="a backslash is an escape"):
        read_experiment(path)
