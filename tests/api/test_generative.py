"""From raw text to generated text."""

import json
import shutil

import numpy as np
import pytest
import sacrebleu
import scipy.special
from flax import nnx

import nlm_jax
from nlm_jax import NlmError
from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import apply
from nlm_jax.data.layouts import corpus
from nlm_jax.planning.defaults import resolve
from nlm_jax.planning.preparation import prepare
from nlm_jax.runtime.hardware import present_devices
from nlm_jax.runtime.sharding import make_mesh
from nlm_jax.training.trainer import _Trainer
from tests import helpers
from tests.helpers import SMALL, run

pytestmark = pytest.mark.report
CYCLE = "one two three é🙂 four.\n"
LM = SMALL | {"tokenizer.name": "byte-bpe", "tokenizer.vocab_size": 260, "data.max_length": 16}
LM |= {"train.steps": 400, "train.batch_size": 8, "train.eval_every": 200}


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    path = tmp_path_factory.mktemp("book") / "book.txt"
    path.write_text(CYCLE * 100, encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def author(book):
    return nlm_jax.train("lm", data=book, out=book.with_name("run"), settings=LM)


def shouted(count, seed=0):
    """Each source with its translation: the same words in capitals."""
    return [(text, text.upper()) for text, _ in helpers.reviews(count, seed)]


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    for name, lines in zip(("lower", "upper"), zip(*shouted(1000), strict=True), strict=True):
        (folder / name).write_text("\n".join(lines))
    settings = SMALL | {"tokenizer.name": "word", "train.steps": 600, "train.batch_tokens": 200}
    settings |= {"train.eval_every": 600, "optim.schedule": "inverse_sqrt", "data.eval_share": 0.05}
    files = ["--data", folder / "lower", "--data", folder / "upper", "--out", folder / "run"]
    result = helpers.nlm("train", "translate", *files, *helpers.as_flags(settings))
    assert result.exit_code == 0, result.stderr
    return folder / "run"


def job_for(task, data, settings):
    config = apply(RunConfig(task), SMALL | {"data.train": data} | settings)
    job = prepare(config, data / "no-tokenizer")
    return resolve(config, job, make_mesh(config.mesh.data), present_devices()), job


def test_a_language_model_learns_and_writes_on_past_its_positions(author):
    assert author.results["perplexity"] < 1.3 < 10 < author.results["baseline"]["perplexity"]
    settings = {"decode.max_new_tokens": 3 * len(CYCLE.encode()) - 3}
    assert "one" + author("one", settings=settings)["text"] == 3 * CYCLE
    pieces = list(author.stream("one", settings=settings))
    assert ["one", *pieces] == ["one", *(3 * CYCLE)[3:]]  # the emoji's four tokens come as one


def test_the_command_streams_what_json_gives(author, book):
    command = ["predict", book.with_name("run"), "one two", "--set=mesh.data=1"]
    (prediction,) = helpers.json_lines(helpers.nlm(*command, "--json").stdout)
    assert helpers.nlm(*command).stdout == prediction["text"] + "\n"
    assert prediction["text"].startswith(" three")


def test_perplexity_is_that_of_a_loop_over_windows(author, tmp_path):
    text = "two one four three\n" * 3
    (tmp_path / "test.txt").write_text(text)
    ids, losses = author.tokenizer.encode(text), []
    for start in range(0, len(ids) - 1, 16):
        window = ids[start : start + 17]
        logits = run(author.module, np.array([(window + [0] * 16)[:16]]))[0]
        losses += [-scipy.special.log_softmax(logits[i])[t] for i, t in enumerate(window[1:])]
    scores = author.evaluate(tmp_path / "test.txt")
    assert scores["tokens"] == len(losses) == len(text) - 1
    assert scores["perplexity"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x" * 17], "has 17 tokens, but .* reads 16 positions"),
        ([""], "empty"),
        (["a", "b"], "--pair"),
    ],
)
def test_an_unfit_prompt_is_refused(author, arguments, message):
    with pytest.raises(NlmError, match=message):
        author(*arguments)


@pytest.mark.slow
def test_a_stopped_run_resumes_with_its_own_tokenizer(author, book, tmp_path, monkeypatch):
    def stop(self, step, start=_Trainer._start_step):
        return start(self, step) if step < 230 else 1 / 0

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(_Trainer, "_start_step", stop)
        nlm_jax.train("lm", data=book, out=tmp_path / "run", settings=LM)
    shutil.move(tmp_path / "run/tokenizer", tmp_path / "aside")
    with pytest.raises(NlmError, match="tokenizer is gone"):
        nlm_jax.train("lm", data=book, out=tmp_path / "run", settings=LM)
    shutil.move(tmp_path / "aside", tmp_path / "run/tokenizer")
    monkeypatch.setattr("nlm_jax.tasks.base.start.train_tokenizer", None)
    nlm_jax.train("lm", data=book, out=tmp_path / "run", settings=LM)
    helpers.assert_same_weights(tmp_path / "run", book.with_name("run"))


@pytest.mark.parametrize("kind", ["unigram", "byte-bpe", "bpe", "word"])
def test_a_stream_tokenised_in_parts_has_the_ids_of_the_whole(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "PART", 50)
    (tmp_path / "book.txt").write_text(story := helpers.story(100))
    _, job = job_for("lm", tmp_path / "book.txt", {"tokenizer.name": kind, "data.eval_share": 0})
    assert job.train.cuts[0].file.ids.tolist() == job.start.tokenizer.encode(story)


@pytest.mark.parametrize("task", ["lm", "translate"])
def test_a_packed_batch_has_the_loss_of_its_examples_alone_with_their_end_tokens(task, tmp_path):
    pairs = [(source, target[: len(target) // 2].strip()) for source, target in shouted(12)]
    path = tmp_path / "data.jsonl"
    path.write_text("".join(json.dumps({"text": a, "target": b}) + "\n" for a, b in pairs))
    settings = {"tokenizer.name": "word", "data.eval_share": 0, "train.batch_size": 12}
    config, job = job_for(task, path, settings | {"train.label_smoothing": 0.2})
    model = job.set_up(config, make_mesh(1))
    batch, count = job.batch(0)
    assert len(batch["targets"]) < count == 12

    tokenizer, losses = job.start.tokenizer, []
    for source, target in pairs:
        (text,) = tokenizer.encode_bare([source if task == "lm" else target])
        ids = np.array([[tokenizer.start_id, *text, *[0] * (12 - len(text))]])
        sources = np.array([(tokenizer.encode(source) + [0] * 12)[:12]])
        logits = run(model, ids) if task == "lm" else run(model, sources, ids, np.sign(sources))
        for row, token in zip(
            scipy.special.log_softmax(logits[0], -1), [*text, tokenizer.end_id], strict=False
        ):
            losses.append(-0.8 * row[token] - 0.2 * row.mean())
    total, weight = nnx.jit(lambda model: job.loss(model, batch, None))(model)
    assert (total, weight) == (pytest.approx(sum(losses), rel=1e-5), len(losses))


def test_a_translator_learns_and_is_scored_as_sacrebleu_scores_it(translator, tmp_path):
    sources, references = zip(*shouted(40, seed=1), strict=True)
    data = helpers.write_csv(tmp_path / "test.csv", zip(sources, references, strict=True))
    options = ["--set=decode.beams=2", "--set=mesh.data=1", "--json"]
    outputs = [
        p["text"]
        for p in helpers.json_lines(helpers.nlm("predict", translator, *sources, *options).stdout)
    ]
    scores = json.loads(helpers.nlm("eval", translator, "--data", data, *options).stdout)
    assert scores["bleu"] == sacrebleu.corpus_bleu(outputs, [references]).score > 80
    assert scores["chrf"] == sacrebleu.corpus_chrf(outputs, [references]).score
    assert "case:mixed" in scores["bleu_signature"]
    assert "GREAT" in (translator / "report.html").read_text()


def test_the_rate_falls_with_the_inverse_square_root_of_the_step(translator):
    lines = [line for line in helpers.logged(translator) if "lr" in line]
    paper = [min(line["step"] ** -0.5, line["step"] * 61**-1.5) for line in lines]
    assert [line["lr"] for line in lines] == pytest.approx(
        SMALL["optim.lr"] * 61**0.5 * np.array(paper)
    )


@pytest.mark.parametrize(
    ("contents", "ending"),
    [
        (
            "Summary\nthe film\twas great\n\na dull book\n",
            ["THE FILM WAS GREAT", "", "A DULL BOOK"],
        ),
        ("it\tES IST\na dull book\tEIN SEHR LANGWEILIGES BUCH\n", ["A DULL BOOK"]),
    ],
    ids=["plain", "pairs"],
)
def test_each_line_of_a_file_gets_its_translation(contents, ending, translator, tmp_path):
    (tmp_path / "input.txt").write_text(contents)
    files = ["--input", tmp_path / "input.txt", "--output", tmp_path / "output.txt"]
    helpers.nlm("predict", translator, *files, "--set=mesh.data=1")
    assert (tmp_path / "output.txt").read_text().splitlines()[1:] == ending


def test_one_lopsided_pair_does_not_stretch_the_rows(tmp_path):
    rows = [(f"{n} " + "word " * 50, "title") for n in range(200)] + [("word", "title " * 50)]
    data = helpers.write_csv(tmp_path / "titles.csv", [("source", "target"), *rows])
    _, job = job_for("translate", data, {"tokenizer.name": "word", "data.eval_share": 0})
    assert job.train.sizes.max() <= 2 * 53


def test_a_long_document_is_tokenised_in_parts_with_one_start_and_one_end(tmp_path):
    text = "没有空格的文字" * 3000
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": text}))
    _, job = job_for("lm", tmp_path / "a.jsonl", {"tokenizer.name": "unigram"})
    ids, tokenizer = job.train.cuts[0].file.ids.tolist(), job.start.tokenizer
    assert tokenizer.decode(ids) == text
    assert [at for at, token in enumerate(ids) if token < 4] == [0, len(ids) - 1]


@pytest.mark.slow
def test_an_encoder_preset_learns_from_random_weights(reviews, tmp_path):
    settings = SMALL | {"model.positions": "rotary", "train.steps": 100, "optim.lr": 3e-3}
    model = nlm_jax.train(
        "classify", model="bert-tiny", data=reviews, out=tmp_path, settings=settings
    )
    assert model.results["accuracy"] == 1


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("lm", {"model.name": "transformer-tiny"}, "trains the decoder family"),
        ("lm", {"model.name": "some/model", "model.layers": 2}, "not a preset"),
        ("lm", {"model.heads": 5}, "does not divide into 5 heads"),
        ("lm", {"tokenizer.name": "char"}, "Did you mean character"),
        ("lm", {"train.batch_size": 2, "train.batch_tokens": 99}, "Set one of them"),
        ("lm", {"data.prefix": "x"}, "is for embed, translate"),
        ("lm", {"decode.beams": 2, "decode.top_k": 2}, "does not sample"),
        ("translate", {}, "has one column"),
    ],
)
def test_settings_that_do_not_fit_are_refused_before_training(
    task, settings, message, book, tmp_path
):
    with pytest.raises(NlmError, match=message):
        nlm_jax.train(task, data=book, out=tmp_path / "run", settings=settings)
    assert not (tmp_path / "run").exists()


def test_text_outside_the_vocabulary_is_reported(book, capsys):
    settings = {"tokenizer.name": "word", "tokenizer.vocab_size": 10, "data.eval_share": 0}
    job_for("lm", book, settings)
    assert "200 tokens (25.00%) are not in the vocabulary" in capsys.readouterr().err


def test_four_devices_and_accumulation_give_a_translator_one_devices_losses(tmp_path):
    data, losses = helpers.write_csv(tmp_path / "pairs.csv", shouted(60)), []
    for name, layout in (("one", {}), ("four", {"mesh.data": 4, "train.accumulate": 2})):
        settings = SMALL | {"tokenizer.name": "word", "train.steps": 4, "train.batch_size": 20}
        nlm_jax.train(
            "translate",
            data=data,
            out=tmp_path / name,
            settings=settings | layout | {"train.eval_every": 4},
        )
        losses.append(
            [line.get("loss") or line["eval_loss"] for line in helpers.logged(tmp_path / name)]
        )
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
