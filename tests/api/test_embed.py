import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nlm_jax
from nlm_jax import NlmError
from tests import helpers

TEXTS = ["this film was great", "dull", "the plot is very very poor and it was a book"]


def alone(model, text):
    return np.array(helpers.run(model.encoder, np.array([model.tokenizer.encode(text)]))[0])


def sentence_folder(tiny_bert, folder, steps, pooling, **text):
    shutil.copytree(tiny_bert, folder)
    modules = [{"path": f"{n}_{step}", "type": f"st.models.{step}"} for n, step in enumerate(steps)]
    (folder / "1_Pooling").mkdir()
    files = {"modules": modules, "1_Pooling/config": pooling, "sentence_bert_config": text}
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return folder


def test_packed_texts_have_their_own_vectors_however_they_are_pooled(trained):
    model = nlm_jax.load(trained)
    tokens = [alone(model, text) for text in TEXTS]
    assert_allclose(model.embed(TEXTS), [t.mean(0) for t in tokens], atol=1e-5)
    for pooling, expected in (
        ("none", tokens[2]),
        ("max", tokens[2].max(0)),
        ("last", tokens[2][-1]),
    ):
        found = model.embed(TEXTS, settings={"embed.pooling": pooling})[2]
        assert_allclose(found, expected, atol=1e-5)
    assert model.embed([]).shape == (0, 16)
    with pytest.raises(NlmError, match="has 2 layers"):
        model.embed("a", settings={"embed.layer": 3})


@pytest.mark.parametrize(
    "pooling",
    [{"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, {"pooling_mode": "cls"}],
)
def test_a_folders_pooling_length_and_norm_are_honoured(pooling, tiny_bert, tmp_path, capsys):
    steps = ["Transformer", "Pooling", "Normalize"]
    model = nlm_jax.load(
        sentence_folder(tiny_bert, tmp_path / "st", steps, pooling, max_seq_length=6)
    )
    first = alone(model, TEXTS[0])[0]
    assert_allclose(model.embed(f"{TEXTS[0]} and so"), first / np.linalg.norm(first), atol=1e-5)
    assert "cut to 6 tokens" in capsys.readouterr().err


def test_a_step_that_is_not_supported_is_not_left_out_silently(tiny_bert, tmp_path):
    folder = sentence_folder(tiny_bert, tmp_path / "st", ["Transformer", "Pooling", "LSTM"], {})
    result = helpers.nlm("embed", folder, "dull")
    assert (result.exit_code, "with LSTM" in result.stderr) == (2, True)


def test_the_command_writes_a_vector_for_each_row_in_order(tiny_bert, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    command, expected = (
        ["embed", tiny_bert, "--input", tmp_path / "in.txt"],
        nlm_jax.load(tiny_bert).embed(TEXTS),
    )
    printed = helpers.nlm(*command, "--output", tmp_path / "out.npy", "--json").stdout
    assert np.load(tmp_path / "out.npy").tobytes() == expected.tobytes()
    assert [line["embedding"] for line in helpers.json_lines(printed)] == expected.tolist()

    command += ["--set", "embed.pooling=none", "--output"]
    assert helpers.nlm(*command, tmp_path / "tokens.npy").exit_code == 2
    helpers.nlm(*command, tmp_path / "tokens.jsonl")
    second = helpers.json_lines((tmp_path / "tokens.jsonl").read_text())[1]
    assert (second["tokens"], np.shape(second["embedding"])) == (
        ["[CLS]", "dull", "[SEP]"],
        (3, 16),
    )


@pytest.mark.peer
@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_every_layer_is_transformers_hidden_state(name, tmp_path):
    import torch

    from tests.hub.test_generative_parity import theirs_from, write_random

    theirs, tokenizer = theirs_from(write_random(name, tmp_path))
    stack = theirs.encoder if name == "t5" else theirs
    with torch.no_grad():
        states = stack(
            **tokenizer(TEXTS[0], return_tensors="pt"), output_hidden_states=True
        ).hidden_states
    ours = nlm_jax.load(tmp_path, settings={"mesh.data": 1, "embed.pooling": "none"})
    for layer, state in zip((0, -2, 2), states, strict=True):
        assert_allclose(ours.embed(TEXTS, settings={"embed.layer": layer})[0], state[0], atol=1e-4)


@pytest.mark.peer
@pytest.mark.hub
def test_minilm_gives_the_vectors_of_its_published_recipe():
    import torch
    import transformers

    texts = [*TEXTS, "Dónde está la biblioteca? " * 60]
    tokenizer = transformers.AutoTokenizer.from_pretrained(helpers.MINILM)
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(helpers.MINILM)(**inputs).last_hidden_state
    expected = torch.nn.functional.normalize((states * inputs["attention_mask"][..., None]).sum(1))
    ours = nlm_jax.load(helpers.MINILM, settings={"mesh.data": 1})
    assert_allclose(ours.embed(texts), expected, atol=1e-4, rtol=0)


def test_a_length_that_only_the_tokenizer_states_and_the_pooling_outlast_fine_tuning(
    tiny_bert, reviews, tmp_path
):
    steps, pooling = ["Transformer", "Pooling", "Normalize"], {"pooling_mode": "cls"}
    folder = sentence_folder(tiny_bert, tmp_path / "st", steps, pooling)
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 6}')
    tuned = helpers.train(
        folder, reviews, tmp_path / "run", {"train.steps": 1, "train.recipe": "plain"}
    )
    for model in (nlm_jax.load(folder), tuned):
        first = alone(model, TEXTS[0])[0]
        assert_allclose(model.embed(f"{TEXTS[0]} and so"), first / np.linalg.norm(first), atol=1e-5)
