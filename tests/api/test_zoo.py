"""Zero-shot labels, heads on models that write, dense layers, experts, and the list of models."""

import json
import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nlm_jax
from nlm_jax import NlmError
from nlm_jax.config.settings import apply
from nlm_jax.hub.architectures import PUBLISHED
from nlm_jax.tasks.classify.zero_shot import task_for_call
from tests import helpers
from tests.hub import peers

TEXTS = ["the film was great", "a dull book and a very poor plot"]
LABELS = ["film", "book", "plot"]
ONE_DEVICE = {"mesh.data": 1}
VERDICTS = dict(enumerate(["contradiction", "neutral", "ENTAILMENT"]))


def assert_scores_of_the_pipeline(name):
    import transformers

    theirs, ours = (
        transformers.pipeline("zero-shot-classification", name),
        nlm_jax.load(name, settings=ONE_DEVICE),
    )
    for each, template in (False, "This example is {}."), (True, "it is a {}"):
        settings = {"decode.multi_label": True, "decode.hypothesis": template} if each else {}
        expected = theirs(TEXTS, LABELS, multi_label=each, hypothesis_template=template)
        for found, wanted in zip(
            ours(TEXTS, labels=LABELS, settings=settings), expected, strict=True
        ):
            assert_allclose(
                [found["scores"][label] for label in wanted["labels"]], wanted["scores"], atol=1e-5
            )
            assert each or found["label"] == wanted["labels"][0]


@pytest.mark.peer
def test_zero_shot_scores_are_the_pipelines(tmp_path):
    peers.write_folder(
        "deberta-v2",
        tmp_path,
        "classify",
        id2label=VERDICTS,
        label2id={name: n for n, name in VERDICTS.items()},
    )
    assert_scores_of_the_pipeline(str(tmp_path))


@pytest.mark.peer
@pytest.mark.hub
@pytest.mark.slow
def test_bart_large_mnli_gives_the_pipelines_scores():
    assert_scores_of_the_pipeline("facebook/bart-large-mnli")


def test_zero_shot_from_the_command_line_on_texts_and_files(trained, tmp_path):
    assert "named entailment" in helpers.nlm("predict", trained, "a", "--labels", "a,b").stderr
    nli = shutil.copytree(trained / "model", tmp_path / "nli")
    helpers.edit_json(nli / "config.json", id2label={0: "entailment", 1: "not_entailment"})
    helpers.edit_json(nli / "nlm.json", text=["premise", "hypothesis"])
    result = helpers.nlm("predict", nli, *TEXTS, "--labels", "film, book", "--json")
    typed, model = helpers.json_lines(result.stdout), nlm_jax.load(nli)
    logits = helpers.run(
        model.module,
        *model.tokenizer.batch(
            [TEXTS[0]] * 2, [f"This example is {w}." for w in ("film", "book")]
        ).values(),
    )[:, 0]
    assert_allclose(
        list(typed[0]["scores"].values()), np.exp(logits) / np.exp(logits).sum(), atol=1e-5
    )

    rows = [
        ("text", "label"),
        (TEXTS[0], typed[0]["label"]),
        (TEXTS[1], ({"film", "book"} - {typed[1]["label"]}).pop()),
    ]
    data = helpers.write_csv(tmp_path / "data.csv", rows)
    result = helpers.nlm("predict", nli, "--input", data, "--labels", "film,book", "--json")
    assert [row["label"] for row in helpers.json_lines(result.stdout)] == [
        t["label"] for t in typed
    ]
    result = helpers.nlm("eval", nli, "--data", data, "--labels", "film,book", "--json")
    assert json.loads(result.stdout)["accuracy"] == 0.5
    each = {"decode.labels": ["film", "book"], "decode.multi_label": True}
    assert task_for_call(model._task, model._spec, apply(model._config, each)).multi_label
    for labels in ("film", "film,film", "film,"):
        assert "two or more" in helpers.nlm("predict", nli, "a", "--labels", labels).stderr


@pytest.mark.peer
@pytest.mark.parametrize(
    ("kind", "task"),
    [
        ("gpt2", "classify"),
        ("gemma3_text", "regress"),
        ("t5", "classify"),
        ("bart", "regress"),
        ("modernbert", "classify"),
    ],
)
def test_any_family_learns_under_a_head_and_opens_in_transformers(kind, task, tmp_path):
    import torch
    import transformers

    rows = helpers.reviews(64)
    rows = (
        rows if task == "classify" else [(t, 10 + 2 * (label == "positive")) for t, label in rows]
    )
    data = helpers.write_csv(tmp_path / "data.csv", [("text", "label"), *rows])
    settings = {"train.steps": 60, "data.eval_share": 0, "model.dropout": 0, "train.log_every": 10}
    start = peers.write_folder(
        kind, tmp_path / "start", **{"pad_token_id": None} if kind == "gpt2" else {}
    )
    ours = helpers.train(start, data, tmp_path / "run", settings, task)
    losses = [line["loss"] for line in helpers.logged(tmp_path / "run")]
    assert losses[-1] < 0.7 * losses[0]

    theirs = peers.opened(kind, tmp_path / "run/model", task)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    with torch.no_grad():
        batch = theirs(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits
    for logits, found in zip(batch, ours(TEXTS), strict=True):
        if task == "regress":
            assert found["value"] == pytest.approx(logits.item(), abs=1e-3)
        else:
            assert_allclose(list(found["scores"].values()), logits.softmax(0), atol=1e-4)
    if kind == "gpt2":
        with pytest.raises(NlmError, match="has no tokens"):
            ours(["fine", ""])


@pytest.mark.peer
def test_the_balancing_loss_of_one_layer_is_transformers_with_its_gradient(tmp_path):
    import torch
    from flax import nnx

    from nlm_jax.layers import AuxiliaryLoss

    folder = peers.write_folder(
        "qwen3_moe", tmp_path, num_hidden_layers=1, router_aux_loss_coef=0.5
    )
    ids = np.random.default_rng(0).integers(6, 300, (2, 20))
    mask = (np.arange(20) < [[20], [7]]).astype(np.int32)
    theirs = peers.opened("qwen3_moe", folder)
    loss = theirs(torch.tensor(ids), torch.tensor(mask), output_router_logits=True).aux_loss
    loss.backward()

    def sown(module):
        module(ids, mask, key=jax.random.key(0))
        return sum(map(jax.numpy.sum, jax.tree.leaves(nnx.state(module, AuxiliaryLoss))))

    value, gradients = nnx.jit(nnx.value_and_grad(sown))(
        nlm_jax.load(folder, settings=ONE_DEVICE).module
    )
    assert value == pytest.approx(0.5 * loss.item(), rel=1e-5)
    router = gradients["stack"]["blocks"]["feed_forward"]["router"]["kernel"][0]
    assert_allclose(router.T, 0.5 * theirs.model.layers[0].mlp.gate.weight.grad, atol=1e-5)


@pytest.mark.peer
def test_dense_layers_give_the_vectors_of_sentence_transformers_also_after_training(
    tiny_bert, tmp_path
):
    import torch
    from sentence_transformers import SentenceTransformer, models

    torch.manual_seed(0)
    dense = (
        models.Dense(16, 9),
        models.Dense(9, 5, bias=False, activation_function=torch.nn.Identity()),
    )
    steps = [models.Transformer(str(tiny_bert)), models.Pooling(16), *dense, models.Normalize()]
    SentenceTransformer(modules=steps).save(str(start := tmp_path / "start"))
    texts = [text for text, _ in helpers.reviews(16)]
    pairs = helpers.write_csv(
        tmp_path / "pairs.csv", [("anchor", "positive"), *((t, t[:12]) for t in texts)]
    )
    helpers.train(start, pairs, tmp_path / "run", {"train.steps": 3, "data.eval_share": 0}, "embed")
    for folder in start, tmp_path / "run/model":
        assert_allclose(
            nlm_jax.load(folder).embed(TEXTS),
            SentenceTransformer(str(folder)).encode(TEXTS),
            atol=1e-5,
        )
    assert nlm_jax.load(start).embed(TEXTS, settings={"embed.pooling": "mean"}).shape == (2, 16)


def test_models_lists_what_train_takes(reviews, tmp_path):
    rows = {row["name"]: row for row in helpers.json_lines(helpers.nlm("models", "--json").stdout)}
    assert rows.keys() > {*PUBLISHED, "nanogpt", "skip-gram"}
    assert rows["bart"]["tasks"] == ["classify", "regress", "translate"]
    assert "denoise" in rows["mt5"]["tasks"]
    assert "mlm" not in rows["skip-gram"]["tasks"]
    with pytest.raises(NlmError, match="not the kind of encoder"):
        nlm_jax.train("mlm", model="skip-gram", data=reviews, out=tmp_path)
    assert "modernbert" in helpers.nlm("models").stdout


@pytest.mark.peer
def test_a_base_model_with_a_template_and_a_token_too_many_learns_where_a_reply_ends(
    tmp_path, capsys
):
    """Qwen's base models are like this, and Gemma's tokenizer has a token with no embedding."""
    start = peers.write_folder("qwen3", tmp_path / "start")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<mask>{% endfor %}"
    spare = ["<mask>", *(f"<image{number}>" for number in range(60))]
    helpers.edit_json(
        start / "tokenizer_config.json", chat_template=template, extra_special_tokens=spare
    )
    base, brief = nlm_jax.load(start, settings=ONE_DEVICE), {"decode.max_new_tokens": 2}
    assert base.tokenizer.vocab_size > base.module.config.vocab_size
    base("a film", settings=brief)
    assert "may be a base model" in capsys.readouterr().err

    def train(reply, out):
        chat = [{"role": "user", "content": "a film"}, {"role": "assistant", "content": reply}]
        (data := tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': chat})}\n" * 4)
        return helpers.train(
            start, data, tmp_path / out, {"train.steps": 2, "data.eval_share": 0}, "lm"
        )

    train("great", "run")("a film", settings=brief)
    stops = json.loads((tmp_path / "run/model/generation_config.json").read_text())["eos_token_id"]
    assert base.tokenizer.encode("<mask>")[0] in stops
    with pytest.raises(NlmError, match="only 322 embeddings"):
        train("<image59>", "other")


@pytest.mark.peer
def test_a_text_that_is_forced_to_end_counts_as_cut(tmp_path, capsys):
    peers.write_folder("marian", tmp_path)
    helpers.edit_json(tmp_path / "generation_config.json", forced_eos_token_id=2, min_length=41)
    nlm_jax.load(tmp_path, settings=ONE_DEVICE)("a film")
    assert "had not ended" in capsys.readouterr().err
