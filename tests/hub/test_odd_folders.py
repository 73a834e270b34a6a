"""Folders that are laid out in a less usual way, beside Transformers."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import nlm_jax
from nlm_jax import NlmError, hub
from nlm_jax.tokenizers import Tokenizer
from tests import helpers
from tests.hub import peers
from tests.hub.test_fields import IDS, our_logits, their_logits

pytestmark = pytest.mark.peer
ONE_DEVICE = {"mesh.data": 1}


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.parametrize("is_only", [False, True])
def test_an_output_table_is_read_beside_tied_embeddings_or_in_their_place(kind, is_only, tmp_path):
    tensors = load_file(path := peers.write_folder(kind, tmp_path) / "model.safetensors")
    name = "shared.weight" if kind == "t5" else "transformer.wte.weight"
    tensors["lm_head.weight"] = (tensors.pop(name) if is_only else tensors[name])[::-1].copy()
    save_file(tensors, path, {"format": "pt"})
    assert_allclose(our_logits(kind, tmp_path), their_logits(kind, tmp_path), atol=2e-4)


def test_t5s_encoder_alone_gives_its_vectors(tmp_path):
    import torch
    import transformers

    theirs = transformers.T5EncoderModel.from_pretrained(peers.write_folder("t5", tmp_path))
    theirs.save_pretrained(tmp_path)
    ours = nlm_jax.load(tmp_path, settings=ONE_DEVICE)
    expected = theirs(torch.tensor([ours.tokenizer.encode("a great film")])).last_hidden_state
    assert_allclose(ours.embed("a great film"), expected[0].mean(0).detach(), atol=1e-4)


@pytest.mark.parametrize("kind", ["bert", "roberta", "llama"])
def test_a_mask_with_a_hole_gives_transformers_vectors(kind, tmp_path):
    import torch
    import transformers

    theirs = transformers.AutoModel.from_pretrained(peers.write_folder(kind, tmp_path))
    mask, ours = np.ones_like(IDS), nlm_jax.load(tmp_path, settings=ONE_DEVICE)
    mask[0, [3, 6, 7]] = 0
    expected = theirs(torch.tensor(IDS), torch.tensor(mask)).last_hidden_state.detach().numpy()
    found = (ours.encoder or ours.module.vectors)(IDS, mask)
    assert_allclose(found[mask == 1], expected[mask == 1], atol=1e-4)


def test_a_batch_of_pairs_gives_transformers_vectors(tmp_path):
    import transformers

    texts, pairs = ["a great film", "it"], ["was dull", "is very fine"]
    theirs = transformers.AutoModel.from_pretrained(peers.write_folder("bert", tmp_path))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs(**tokenizer(texts, pairs, padding=True, return_tensors="pt"))[0].detach()
    ours = nlm_jax.load(tmp_path, settings=ONE_DEVICE)
    real = (batch := ours.tokenizer.batch(texts, pairs))["segments"] == 1
    assert_allclose(ours.encoder(**batch)[real], expected.numpy()[real], atol=1e-4)


def test_thai_gets_transformers_entities(tmp_path):
    import torch
    import transformers

    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "สมชาย", "ไป", "ตลาด", "และ", "ทะเล", "<mask>"]
    transformers.XLMRobertaTokenizer([(p, -1.0) for p in pieces]).save_pretrained(tmp_path)
    labels = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
    config = peers.config_of("xlm-roberta", id2label=labels)
    model = peers.randomised(transformers.XLMRobertaForTokenClassification(config))
    # Random tokens' vectors are much alike, so the head is made to see only how they differ.
    vectors = model.roberta(torch.tensor([[0, *range(4, 10), 2]]))[0][0]
    model.classifier.bias.data = -model.classifier.weight @ vectors[1:-1].mean(0)
    model.save_pretrained(tmp_path)
    text, ours = "สมชายไปตลาดและทะเล", nlm_jax.load(tmp_path, settings=ONE_DEVICE)
    tagger = transformers.pipeline("token-classification", tmp_path, aggregation_strategy="simple")
    expected = [(e["start"], e["end"], e["entity_group"]) for e in tagger(text) if e["word"]]
    found = ours(text)["entities"]
    assert [(e["start"], e["end"], e["label"]) for e in found] == expected
    assert len(found) > 1

    spans = [[e["start"], e["end"], e["label"]] for e in found]
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": text, "label": spans}))
    assert ours.evaluate(tmp_path / "a.jsonl")["f1"] == 1


def test_a_gpt2_of_vocabulary_files_has_no_frame_and_its_class_names_its_end(tmp_path):
    import transformers

    Tokenizer.load(peers.write_folder("gpt2", tmp_path))._backend.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": "{{ eos_token }}"}')
    ours, theirs = Tokenizer.load(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ours.encode("a great film") == theirs("a great film")["input_ids"]
    assert ours.chat([]) == "<|endoftext|>"
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>"}}')
    assert Tokenizer.load(tmp_path).chat([]) == "</s>"


def test_a_decoder_under_a_taggers_head_is_refused_by_name(tmp_path):
    peers.write_folder("gpt2", tmp_path)
    helpers.edit_json(tmp_path / "config.json", architectures=["GPT2ForTokenClassification"])
    with pytest.raises(NlmError, match="GPT2ForTokenClassification"):
        nlm_jax.load(tmp_path)


def test_names_that_only_label2id_has_are_used(trained, tmp_path):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    helpers.edit_json(folder / "config.json", id2label=None, label2id={"up": 1, "down": 0})
    assert nlm_jax.load(folder).labels == ("down", "up")


def test_sentencepieces_own_file_is_saved_with_the_model(tmp_path):
    (peers.write_folder("llama", tmp_path) / "tokenizer.model").write_bytes(b"pieces")
    hub.save(hub.open_model(str(tmp_path)), nlm_jax.load(tmp_path).module, tmp_path / "saved", {})
    assert (tmp_path / "saved/tokenizer.model").read_bytes() == b"pieces"


def test_a_model_of_format_1_keeps_what_it_was_trained_with_and_is_saved_so(tmp_path):
    """It was trained with case, on a tokenizer that Transformers would have lower-cased."""
    import transformers

    (peers.write_folder("bert", tmp_path) / "tokenizer_config.json").write_text("{}")
    helpers.edit_json(tmp_path / "config.json", is_causal=True)
    (tmp_path / "nlm.json").write_text('{"format_version": 1, "task": "mlm"}')
    model = nlm_jax.load(tmp_path)
    assert model.tokenizer.tokens(ids := model.tokenizer.encode("The"))[1] == "The"
    hub.save(
        hub.open_model(str(tmp_path)), model.module, saved := tmp_path / "saved", {"task": "mlm"}
    )
    theirs = transformers.AutoTokenizer.from_pretrained(saved)
    assert nlm_jax.load(saved).tokenizer.encode("The") == theirs("The")["input_ids"] == ids
    assert theirs("a", "a")["token_type_ids"][-1] == 1
