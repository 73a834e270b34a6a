"""From raw text to generated text."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import sacrebleu
import scipy.special
from flax import nnx

import nlm_jax
from nlm_jax import NlmError, ops, tokenizers
from nlm_jax.api import train
from nlm_jax.data.layouts import corpus
from nlm_jax.training.trainer import Trainer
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


def resolved(task, data, settings):
    return train.resolved(train.configured(task, None, {"data.train": data}, SMALL | settings))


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
    def stop(self, step, start=Trainer._start_step):
        return start(self, step) if step < 230 else 1 / 0

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "_start_step", stop)
        nlm_jax.train("lm", data=book, out=tmp_path / "run", settings=LM)
    shutil.move(tmp_path / "run/tokenizer", tmp_path / "aside")
    with pytest.raises(NlmError, match="tokenizer is gone"):
        nlm_jax.train("lm", data=book, out=tmp_path / "run", settings=LM)
    shutil.move(tmp_path / "aside", tmp_path / "run/tokenizer")
    monkeypatch.setattr("nlm_jax.tasks.base_model.train_tokenizer", None)
    nlm_jax.train("lm", data=book, out=tmp_path / "run", settings=LM)
    helpers.assert_same_weights(tmp_path / "run", book.with_name("run"))


@pytest.mark.parametrize("kind", ["unigram", "byte-bpe", "bpe", "word"])
def test_a_stream_tokenised_in_parts_has_the_ids_of_the_whole(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "PART", 50)
    (tmp_path / "book.txt").write_text(story := helpers.story(100))
    plan = resolved("lm", tmp_path / "book.txt", {"tokenizer.name": kind, "data.eval_share": 0})
    assert plan.data.train.cuts[0].file.ids.tolist() == plan.data.spec.tokenizer.encode(story)


@pytest.mark.parametrize("task", ["lm", "translate"])
def test_a_packed_batch_has_the_loss_of_its_examples_alone_with_their_end_tokens(task, tmp_path):
    pairs = [(source, target[: len(target) // 2].strip()) for source, target in shouted(12)]
    path = tmp_path / "data.jsonl"
    path.write_text("".join(json.dumps({"text": a, "target": b}) + "\n" for a, b in pairs))
    settings = {"tokenizer.name": "word", "data.eval_share": 0, "train.batch_size": 12}
    plan = resolved(task, path, settings | {"train.label_smoothing": 0.2})
    model = plan.module()
    batch = plan.batches(0)
    assert len(batch["targets"]) < plan.batches.examples(0) == 12
    assert set(batch) == {"inputs", "targets", "weights"}
    assert batch["weights"].dtype == np.float32
    assert (batch["weights"] == (batch["inputs"]["segments"] > 0)).all()

    tokenizer, losses = plan.data.spec.tokenizer, []
    for source, target in pairs:
        (text,) = tokenizer.encode_bare([source if task == "lm" else target])
        ids = np.array([[tokenizer.start_id, *text, *[0] * (12 - len(text))]])
        sources = np.array([(tokenizer.encode(source) + [0] * 12)[:12]])
        logits = run(model, ids) if task == "lm" else run(model, sources, ids, np.sign(sources))
        for row, token in zip(
            scipy.special.log_softmax(logits[0], -1), [*text, tokenizer.end_id], strict=False
        ):
            losses.append(-0.8 * row[token] - 0.2 * row.mean())
    total, weight = nnx.jit(lambda model: plan.loss(model, batch, None))(model)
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
    plan = resolved("translate", data, {"tokenizer.name": "word", "data.eval_share": 0})
    assert plan.data.train.sizes.max() <= 2 * 53


def test_a_long_document_is_tokenised_in_parts_with_one_start_and_one_end(tmp_path):
    text = "没有空格的文字" * 3000
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": text}))
    plan = resolved("lm", tmp_path / "a.jsonl", {"tokenizer.name": "unigram"})
    ids, tokenizer = plan.data.train.cuts[0].file.ids.tolist(), plan.data.spec.tokenizer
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
    resolved("lm", book, settings)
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


class Mixer(nnx.Module):
    """A module with no config or cache, which fails on a row of more than 12 tokens."""

    def __init__(self, vocab_size, causal=True):
        rngs = nnx.Rngs(0)
        self.causal = causal
        self.embed = nnx.Embed(vocab_size, 16, rngs=rngs)
        self.positions = nnx.Param(0.1 * rngs.normal((12, 16)))
        self.gate = nnx.Param(jnp.zeros(16))  # At first, this hides what attention reads.
        self.output = nnx.Linear(16, vocab_size, rngs=rngs)

    def __call__(self, ids, segments, *, key):
        x = self.embed(ids) + self.positions[: ids.shape[1]]
        visible = ops.segment_mask(segments, segments)
        if self.causal:
            visible &= ops.causal_mask(ids.shape[1])
        return self.output(x + self.gate * ops.multi_head_attention(x, x, x, visible, heads=2))


def train_mixer(folder, causal):
    """Train on documents of unequal length, which would pack best into longer rows."""
    texts = [text for text, _ in helpers.reviews(40)]
    tokenizer = tokenizers.train_tokenizer("character", texts, 100)
    data = folder / "reviews.jsonl"
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    module = Mixer(tokenizer.vocab_size, causal)
    settings = {"train.steps": 4, "train.batch_size": 16, "decode.max_new_tokens": 20}
    return nlm_jax.train(
        "lm", model=module, tokenizer=tokenizer, data=data, out=folder / "run", settings=settings
    )


def test_your_own_module_trains_scores_and_writes_within_its_positions(tmp_path):
    model = train_mixer(tmp_path, causal=True)
    assert "flops" not in model.results
    assert "the model goes on" in (tmp_path / "run/report.html").read_text()
    settings = {"decode.max_new_tokens": 20}
    text = model("the", settings=settings)["text"]
    assert "".join(model.stream("the", settings=settings)) == text

    def log_probability(text, first):
        ids = np.array([model.tokenizer.encode(text)])
        logits = model.module(ids[:, :-1], np.ones_like(ids[:, :-1]), key=None)[0]
        return -float(ops.cross_entropy(logits, ids[0, 1:])[first:].sum())

    prompt = len(model.tokenizer.encode("the"))
    endings = [" film was", " a", " book"]
    expected = [log_probability("the" + ending, prompt - 1) for ending in endings]
    assert model.score("the", endings) == pytest.approx(np.array(expected), abs=1e-3)
    (tmp_path / "test.txt").write_text("the film was")
    scores = model.evaluate(tmp_path / "test.txt")
    assert -scores["loss"] * scores["tokens"] == pytest.approx(
        log_probability("the film was", 0), abs=1e-3
    )
    with pytest.raises(NlmError, match="has 12 positions"):
        model("the", settings={"data.max_length": 13})


def test_your_own_module_is_refused_if_it_reads_the_future(tmp_path):
    with pytest.raises(NlmError, match="In Mixer, a token's logits depend on the tokens after it"):
        train_mixer(tmp_path, causal=False)
    assert not (tmp_path / "run").exists()


def test_completions_are_tokenised_once_and_have_the_weights_that_are_asked_for(
    tmp_path, monkeypatch
):
    rows = [{"prompt": f"{word}:", "completion": word[::-1]} for word in ("one", "two", "three")]
    data = tmp_path / "completions.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    calls = []

    def counted(self, *arguments, encode=tokenizers.Tokenizer.encode_marking):
        calls.append(arguments)
        return encode(self, *arguments)

    monkeypatch.setattr(tokenizers.Tokenizer, "encode_marking", counted)
    settings = {"tokenizer.name": "character", "data.eval_share": 0, "train.batch_size": 3}
    assert resolved("lm", data, settings).batches(0)["weights"].sum() == 11 + 3  # with end tokens
    assert len(calls) == len(rows)
    everything = resolved("lm", data, settings | {"train.loss_on": "all"}).batches(0)
    assert everything["weights"].sum() == 14 + 11 + 3
