import json
import shutil
import subprocess

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import nlm_jax
from nlm_jax import NlmError, hub
from tests import helpers, stand_in_hub


@pytest.fixture
def folder(tiny_bert, tmp_path):
    return shutil.copytree(tiny_bert, tmp_path / "model")


def rewrite_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(dict(filter(None, (change(*item) for item in load_file(path).items()))), path)


def hidden(folder):
    return nlm_jax.load(folder).encoder(jnp.array([[2, 5, 11, 3]]))


def test_old_names_and_names_without_a_prefix_load(folder, tiny_bert):
    def old(name, value):
        name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        return name.removeprefix("bert."), value

    rewrite_weights(folder, old)
    np.testing.assert_array_equal(hidden(folder), hidden(tiny_bert))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_weights_load_as_float32(folder, tiny_bert, dtype):
    rewrite_weights(folder, lambda name, value: (name, value.astype(dtype)))
    assert hidden(folder).dtype == np.float32
    np.testing.assert_allclose(hidden(folder), hidden(tiny_bert), atol=0.03)


def test_a_missing_encoder_tensor_is_an_error(folder):
    lost = "bert.encoder.layer.1.output.dense.bias"
    rewrite_weights(folder, lambda name, value: (name, value) if name != lost else None)
    with pytest.raises(NlmError, match=f"lacks the tensor {lost}"):
        nlm_jax.load(folder)


def test_a_classifier_whose_head_is_missing_is_not_given_a_random_one(folder):
    helpers.edit_json(folder / "config.json", architectures=["BertForSequenceClassification"])
    with pytest.raises(NlmError, match="lacks the tensor classifier"):
        nlm_jax.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "xlnet"}, "'xlnet' is not supported"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type is 'relative_key'"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"hidden_size": "wide"}, "hidden_size is 'wide'"),
        ({"num_attention_heads": 3}, "does not divide into 3 heads"),
        ({"intermediate_size": 64}, "has shape"),
        ({"num_hidden_layers": 10**9}, "layers is 1,000,000,000, which is over the limit"),
        ({"vocab_size": 10**30}, "vocab_size .* over the limit"),
        ({"hidden_size": 2**20, "intermediate_size": 2**20, "num_hidden_layers": 999}, "has shape"),
        ({"max_position_embeddings": 2**30}, "has shape"),
        ({"architectures": ["BertForSequenceClassification"], "num_labels": 10**12}, "num_labels"),
        ({"architectures": 7}, "architectures is 7"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused(folder, change, message):
    helpers.edit_json(folder / "config.json", **change)
    with pytest.raises(NlmError, match=message):
        nlm_jax.load(folder)


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_cut_off_weights_file_is_named(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(NlmError, match=r"model\.safetensors is cut off"):
        nlm_jax.load(folder)


def test_pickled_weights_are_not_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(NlmError, match="pickle"):
        nlm_jax.load(folder)


def test_a_tokenizer_larger_than_the_model_is_refused(folder):
    (folder / "added_tokens.json").write_text(json.dumps({"zebra": len(helpers.VOCABULARY)}))
    with pytest.raises(NlmError, match="the model has only 25 embeddings"):
        hub.open_model(str(folder)).encode([("a zebra",)], 16)


def test_a_folder_from_a_later_release_is_refused_by_name(folder):
    (folder / "nlm.json").write_text('{"format_version": 99}')
    with pytest.raises(NlmError, match="format_version 99"):
        nlm_jax.load(folder)


@pytest.mark.slow
def test_only_the_hubs_own_conversion_of_a_pickle_is_taken_and_it_then_works_offline(
    tiny_bert, tmp_path
):
    files = {path.name: path.read_bytes() for path in tiny_bert.iterdir()}
    converted = {"model.safetensors": files.pop("model.safetensors")}
    files["pytorch_model.bin"], requests = b"a pickle", {"someone": {"model.safetensors": b"junk"}}

    def embed(environment):
        command = [*helpers.NLM, "embed", "old/bert", "a film", "--json"]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    with stand_in_hub.serving("old/bert", files, tmp_path, requests=requests) as environment:
        assert "save_pretrained writes safetensors" in embed(environment).stderr
        requests["SFconvertbot"] = converted
        online = embed(environment)
    expected = nlm_jax.load(tiny_bert).embed("a film")
    assert json.loads(online.stdout)["embedding"] == pytest.approx(expected, abs=1e-5)
    assert embed(environment | {"HF_HUB_OFFLINE": "1"}).stdout == online.stdout
