"""What another library has written in a folder is followed, or is refused by its true cause."""

import dataclasses
import json
import socket
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nlm_jax
from nlm_jax import NlmError
from tests import helpers, stand_in_hub
from tests.hub import peers

ONE_DEVICE = {"mesh.data": 1}
TEXTS = ["a fine film", "the plot is dull"]
GENERAL = "config_sentence_transformers.json"


def their_embedder(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")


@pytest.fixture
def embedder(tmp_path):
    their_embedder(peers.write_folder("bert", tmp_path / "bert")).save(str(tmp_path / "embedder"))
    return tmp_path / "embedder"


@pytest.mark.peer
def test_vectors_are_truncated_and_each_column_has_its_prompt(embedder, tmp_path):
    prompts = {"query": "this ", "document": "quite a "}
    helpers.edit_json(embedder / GENERAL, truncate_dim=8, prompts=prompts)
    rows = [{"query": text, "pos": [text[::-1], label]} for text, label in helpers.reviews(8)]
    rows = [
        row | {"negative_1": "poor", "negative_2": "dull" * (n % 2)} for n, row in enumerate(rows)
    ]
    helpers.train(embedder, rows, tmp_path / "run", {"train.steps": 2}, "embed")
    for folder in (embedder, tmp_path / "run/model"):
        ours, theirs = nlm_jax.load(folder, settings=ONE_DEVICE), their_embedder(folder)
        assert_allclose(ours.embed(TEXTS), theirs.encode(TEXTS), atol=1e-4)
        assert ours.embed(TEXTS).shape == (2, 8)
    cosine = theirs.similarity(theirs.encode_query(TEXTS[0]), theirs.encode_document(TEXTS[1]))
    assert ours(*TEXTS)["similarity"] == pytest.approx(cosine.item(), abs=1e-4)


@pytest.mark.peer
@pytest.mark.parametrize(
    "stated",
    [{"modality_config": {"message": {"method": "forward"}}}, {"query_length": 4}, {"novel": 1}],
)
def test_a_key_that_could_change_the_vectors_is_refused(embedder, stated):
    helpers.edit_json(embedder / "sentence_bert_config.json", **stated)
    with pytest.raises(NlmError, match=next(iter(stated))):
        nlm_jax.load(embedder).embed(TEXTS)


@pytest.mark.peer
@pytest.mark.slow
def test_a_partial_cache_is_refused_and_a_whole_one_outlasts_a_silent_hub(embedder, tmp_path):
    files = {str(p.relative_to(embedder)): b for p, b in helpers.contents(embedder).items()}
    main = "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"
    one_by_one = (
        f"import huggingface_hub as h\nfor f in {main}: h.hf_hub_download('an/embedder', f)"
    )
    impatient = "from nlm_jax import cli\nfrom nlm_jax.hub import downloads\n"
    impatient += "downloads.WITH_A_CACHE = 1\ncli.main()"

    def run(program, environment):
        command = [helpers.NLM[0], "-c", program, "embed", "an/embedder", TEXTS[0], "--json"]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)

    with stand_in_hub.serving("an/embedder", files, tmp_path / "cache") as environment:
        assert run(one_by_one, environment).returncode == 0
        assert "may lack" in run(impatient, environment | {"HF_HUB_OFFLINE": "1"}).stderr
        online = run(impatient, environment).stdout
    assert_allclose(
        json.loads(online)["embedding"], their_embedder(embedder).encode(TEXTS[0]), atol=1e-4
    )
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert run(impatient, environment | {"HF_ENDPOINT": address}).stdout == online


def adapted(folder, model, **config):
    import peft

    peft.get_peft_model(
        model, peft.LoraConfig(r=2, init_lora_weights=False, **config)
    ).save_pretrained(folder)
    return folder


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore")
def test_an_adapter_is_read_as_peft_does_or_refused_by_its_true_cause(tmp_path):
    import torch

    def opened(kind, task=None):
        return peers.auto_class(kind, task).from_pretrained(tmp_path / kind)

    for kind in ("gpt2", "bert"):
        peers.write_folder(kind, tmp_path / kind)
    with pytest.raises(NlmError, match="tied to the embeddings"):
        nlm_jax.load(adapted(tmp_path / "a", opened("gpt2"), target_modules=["lm_head"]))
    (grown := opened("gpt2")).resize_token_embeddings(330)
    with pytest.raises(NlmError, match="added tokens"):
        nlm_jax.load(adapted(tmp_path / "b", grown))
    with pytest.raises(NlmError, match="neither it nor its base holds that head"):
        nlm_jax.load(adapted(tmp_path / "c", opened("bert", "tag")))
    theirs = opened("bert", "tag")
    ours = nlm_jax.load(adapted(tmp_path / "d", theirs, modules_to_save=["classifier"]))
    with torch.no_grad():
        expected = theirs.eval()(torch.tensor(ids := np.array([[2, 9, 14, 3]]))).logits
    assert_allclose(helpers.run(ours.module, ids), expected, atol=1e-4)


@pytest.mark.peer
@pytest.mark.parametrize(("kind", "task"), [("modernbert", "mlm"), ("gemma3_text", "lm")])
def test_a_published_config_that_is_trained_from_scratch_keeps_its_architecture(
    kind, task, tmp_path
):
    import torch

    published = nlm_jax.load(peers.write_folder(kind, tmp_path / "published")).module
    config = dataclasses.replace(getattr(published, "encoder", published).config, max_positions=16)
    (data := tmp_path / "story.txt").write_text(helpers.story(40))
    settings = {"train.steps": 2, "data.eval_share": 0, "tokenizer.name": "word"}
    ours = helpers.train(config, data, tmp_path / "run", settings, task)
    assert json.loads((tmp_path / "run/model/config.json").read_text())["model_type"] == kind
    ids = np.array([[5, 9, 14, 8, 12, 13, 7, 9, 14, 11, 6]])
    with torch.no_grad():
        expected = peers.opened(kind, tmp_path / "run/model")(
            torch.tensor(ids), output_hidden_states=True
        )
    found = helpers.run(ours.module if task == "lm" else ours.encoder, ids)
    assert_allclose(
        found, expected.logits if task == "lm" else expected.hidden_states[-1], atol=1e-4
    )
