"""Our models and tokenizers beside Transformers' on the same inputs."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nlm_jax
from nlm_jax import hub
from nlm_jax.data.batching.batches import inference_batches
from nlm_jax.data.batching.packing import EMPTY, fill
from nlm_jax.hub.opening import find_model
from nlm_jax.inference.forward import outputs_for
from nlm_jax.ops import segment_positions
from nlm_jax.runtime.sharding import make_mesh
from nlm_jax.tokenizers import Tokenizer
from tests import helpers
from tests.helpers import run
from tests.hub import peers

pytestmark = pytest.mark.peer

TEXTS = [
    "This movie is great",
    "There are many meaningless points in the documentary film",
    "Dónde está la BIBLIOTECA? 大型语言模型 🙂",
    "a [MASK] or a <mask>,\ttabs  and spaces",
    "",
]
SINGLES = [(text,) for text in TEXTS]
PAIRS = [(TEXTS[0], TEXTS[1]), (TEXTS[2], TEXTS[0]), (TEXTS[1], TEXTS[3]), ("a", "film")]
PUBLISHED = [
    "google-bert/bert-base-uncased",
    helpers.MINILM,
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "FacebookAI/roberta-base",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
# This model amplifies rounding: in its middle layers, Transformers in float32 is up to 1e-3 from
# itself in float64. Its hidden states miss 1e-4, so only its tokens and logits are compared.
ILL_CONDITIONED = "FacebookAI/xlm-roberta-base"


def their_inputs(folder, examples, **options):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    columns = map(list, zip(*examples, strict=True))
    return tokenizer(*columns, padding=True, return_tensors="pt", **options)


def their_model(folder):
    import transformers

    return transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, output_loading_info=True
    )


@pytest.fixture(scope="module", params=["bert", "distilbert", "roberta", "xlm-roberta"])
def random_classifier(request, tmp_path_factory):
    """A folder as Transformers saves it, with no parameter left at a 0 or 1 that hides a mix-up."""
    import tokenizers
    import torch
    import transformers

    kind, folder = request.param, tmp_path_factory.mktemp(request.param)
    words = helpers.VOCABULARY[5:]
    if kind == "roberta":
        built = tokenizers.ByteLevelBPETokenizer()
        specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        built.train_from_iterator(2 * [" ".join(words)], 320, special_tokens=specials)
        built.save_model(str(folder))
    elif kind == "xlm-roberta":
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in words), "<mask>"]
        transformers.XLMRobertaTokenizer([(p, -1.0) for p in pieces]).save_pretrained(folder)
    else:
        (folder / "vocab.txt").write_text("\n".join(helpers.VOCABULARY))
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes["hidden_dim" if kind == "distilbert" else "intermediate_size"] = 24
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=320, max_position_embeddings=130, num_labels=3, **sizes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="20KB" if kind == "bert" else "1GB")
    return folder


def assert_parity(path, hidden_states=True):
    """Tokens, every layer's hidden states, and logits, on padded and on packed batches."""
    import torch

    theirs, folder = their_model(path)[0], hub.open_model(str(path))
    if folder.config.task in (
        None,
        "mlm",
    ):  # give both sides the head that Transformers has just drawn
        theirs.save_pretrained(path := path.parent / "with-head")
        folder.tokenizer.save(path, 512)
    ours = nlm_jax.load(path, settings={"mesh.data": 1})
    for examples in (SINGLES, PAIRS):
        inputs = their_inputs(folder.path, examples)
        with torch.no_grad():
            expected = theirs(**inputs, output_hidden_states=True)
        ids, mask = inputs["input_ids"].numpy(), inputs["attention_mask"].numpy()
        types = inputs["token_type_ids"].numpy() if "token_type_ids" in inputs else None
        real, last = mask == 1, expected.hidden_states[-1].numpy()
        encoded = folder.encode(examples, folder.config.network.max_positions)
        assert encoded.ids.tolist() == ids[real].tolist()

        assert_allclose(run(ours.module, ids, mask, types), expected.logits, atol=1e-4, rtol=0)
        logits = outputs_for(ours.module, encoded, make_mesh(1))
        assert_allclose(logits, expected.logits, atol=1e-4, rtol=0)
        if not hidden_states:
            continue

        x = run(ours.encoder.embeddings, ids, segment_positions(mask), types)
        for layer, hidden in enumerate(expected.hidden_states[:-1]):
            assert_allclose(x[real], hidden.numpy()[real], atol=1e-4, rtol=0)
            x = run(ours.encoder.stack.block(layer), x, mask)
        assert_allclose(run(ours.encoder, ids, mask, types)[real], last[real], atol=1e-4, rtol=0)

        for placement, length in inference_batches(encoded.lengths):
            assert (placement != EMPTY).sum(axis=1).max() > 1
            packed = fill(encoded, placement, length)
            hidden = run(ours.encoder, packed["ids"], packed["segments"], packed["types"])
            for row, slot in np.argwhere(placement != EMPTY):
                found, example = (
                    hidden[row, packed["segments"][row] == slot + 1],
                    placement[row, slot],
                )
                assert_allclose(found, last[example, real[example]], atol=1e-4, rtol=0)


def test_random_models_match(random_classifier):
    assert_parity(random_classifier)


@pytest.mark.hub
@pytest.mark.parametrize("name", [*PUBLISHED, ILL_CONDITIONED])
def test_published_models_match(name, tmp_path):
    (tmp_path / "model").symlink_to(find_model(name))
    assert_parity(tmp_path / "model", hidden_states=name != ILL_CONDITIONED)
    shutil.rmtree(tmp_path / "with-head", ignore_errors=True)


@pytest.mark.parametrize("task", ["classify", "regress"])
def test_transformers_gives_our_predictions_from_our_folder(random_classifier, task, tmp_path):
    import torch

    rows = helpers.reviews(40)
    # Pairs of four classes are pooled by the mean, and pairs with a score by the first token.
    labels = ["abcd"[n % 4] if task == "classify" else 100 + n for n in range(len(rows))]
    pairs = [(text, rows[index - 1][0]) for index, (text, _) in enumerate(rows)]
    table = [(*pair, label) for pair, label in zip(pairs, labels, strict=True)]
    data = helpers.write_csv(tmp_path / "pairs.csv", [("text_a", "text_b", "label"), *table])
    settings = {"train.steps": 3, "data.max_length": 16, "data.eval_share": 0}
    ours = helpers.train(random_classifier, data, tmp_path / "run", settings, task)
    predictions = ours(*zip(*pairs, strict=True))

    theirs, loading = their_model(tmp_path / "run/model")
    assert not any(loading.values())
    assert ours.encoder.config.layers == 3
    assert theirs.config.num_hidden_layers == {"classify": 4, "regress": 3}[task]
    inputs = their_inputs(tmp_path / "run/model", pairs, truncation=True)
    assert inputs["input_ids"].shape[1] == 16
    with torch.no_grad():
        logits = theirs(**inputs).logits
    if task == "regress":
        assert_allclose([p["value"] for p in predictions], logits[:, 0], atol=1e-4, rtol=1e-6)
    else:
        names = [theirs.config.id2label[index] for index in range(4)]
        scores = [[p["scores"][name] for name in names] for p in predictions]
        assert_allclose(scores, logits.softmax(-1), atol=1e-5)


def test_transformers_gives_our_calibrated_scores_of_whole_documents(tiny_bert, tmp_path):
    import torch
    import transformers

    texts = [" ".join([text] * (1 + n % 9)) for n, (text, _) in enumerate(helpers.reviews(60))]
    rows = [(text, "|".join({"film", "book"} & {*text.split()})) for text in texts]
    data = helpers.write_csv(tmp_path / "data.csv", [("text", "label"), *rows])
    settings = {"train.steps": 10, "data.windows": True, "data.label_separator": "|"}
    ours = helpers.train(tiny_bert, data, tmp_path / "run", settings)(texts)

    theirs = their_model(tmp_path / "run/model")[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    windows = []
    for text, found in zip(texts, ours, strict=True):
        inputs = tokenizer(
            text, truncation=True, padding=True, return_overflowing_tokens=True, return_tensors="pt"
        )
        windows.append(len(inputs.pop("overflow_to_sample_mapping")))
        tokens = inputs["attention_mask"].sum(1, keepdim=True)
        with torch.no_grad():
            logits = (theirs(**inputs).logits * tokens).sum(0) / tokens.sum()
        assert_allclose(list(found["scores"].values()), logits.sigmoid(), atol=1e-4)
    assert (min(windows), max(windows)) == (1, 3)


def test_a_pooling_layer_that_transformers_has_trained_is_read_as_a_block(trained, tmp_path):
    import torch

    theirs = their_model(trained / "model")[0]
    torch.manual_seed(0)
    for parameter in theirs.bert.encoder.layer[-1].parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    theirs.save_pretrained(shutil.copytree(trained / "model", tmp_path / "model"))
    assert nlm_jax.load(tmp_path / "model").encoder.config.layers == 3
    with torch.no_grad():
        scores = theirs(**their_inputs(trained / "model", SINGLES)).logits.softmax(-1)
    ours = nlm_jax.load(tmp_path / "model")(TEXTS)
    assert_allclose([list(found["scores"].values()) for found in ours], scores, atol=1e-4)


def test_training_follows_pytorchs_adamw_step_for_step(tiny_bert, reviews, tmp_path):
    import torch

    from nlm_jax.data.batching.order import EvenOrder

    start = tmp_path / "start"
    theirs = their_model(tiny_bert)[0]
    theirs.save_pretrained(start)
    shutil.copy(tiny_bert / "vocab.txt", start)
    rows = [(text, int(label == "positive")) for text, label in helpers.reviews(40)]
    data = helpers.write_csv(tmp_path / "data.csv", [("text", "label"), *rows])
    settings = {"train.steps": 8, "train.log_every": 1, "model.dropout": 0, "data.eval_share": 0}
    settings |= {"optim.warmup": 0.25, "optim.weight_decay": 2.0, "optim.clip": 0.05}
    settings |= {"train.recipe": "plain"}
    helpers.train(start, data, tmp_path / "run", settings)

    groups = [
        {"params": [p for p in theirs.parameters() if p.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 2.0), (1, 0.0))
    ]
    lengths = their_inputs(start, [(text,) for text, _ in rows])["attention_mask"].sum(1).numpy()
    optimizer, order = torch.optim.AdamW(groups), EvenOrder(lengths, 16, seed=0)
    shares = [1 / 3, 2 / 3, 1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]
    for step, (share, line) in enumerate(
        zip(shares, helpers.logged(tmp_path / "run"), strict=True)
    ):
        texts, labels = zip(*(rows[index] for index in order.batch(step)), strict=True)
        inputs = their_inputs(start, [(text,) for text in texts])
        loss = theirs(**inputs, labels=torch.tensor(labels)).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.05)
        for group in optimizer.param_groups:
            group["lr"] = 5e-3 * share
        optimizer.step()
        optimizer.zero_grad()
        assert_allclose([line["loss"], line["gradient_norm"]], [loss.item(), norm], rtol=1e-3)
    for name, value in helpers.saved_weights(tmp_path / "run").items():
        assert_allclose(value, theirs.state_dict()[name], atol=2e-4, err_msg=name)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-bert/bert-base-cased", "FacebookAI/roberta-base"])
def test_a_tokenizer_built_from_its_vocabulary_files_matches(name, tmp_path):
    import huggingface_hub

    files = ["vocab.*", "merges.txt", "tokenizer_config.json", "config.json"]
    huggingface_hub.snapshot_download(name, allow_patterns=files, local_dir=tmp_path)
    for examples in (SINGLES, PAIRS):
        inputs = their_inputs(tmp_path, examples)
        expected = inputs["input_ids"][inputs["attention_mask"] == 1].tolist()
        assert Tokenizer.load(tmp_path).encode_all(examples, 128).ids.tolist() == expected


@pytest.mark.hub
@pytest.mark.data
def test_published_sst2_model_gets_794_of_872_right_as_in_transformers(glue):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    result = helpers.nlm("eval", name, "--data", glue / "SST-2/dev.tsv", "--json")
    assert json.loads(result.stdout)["accuracy"] == 794 / 872
    assert "0 as NEGATIVE, 1 as POSITIVE" in result.stderr


@pytest.mark.hub
def test_modernbert_base_fills_masks_as_in_transformers():
    """Transformers' own float32 logits are 6e-4 from its float64, so the bound is relative."""
    import torch
    import transformers

    name, texts = "answerdotai/ModernBERT-base", [*TEXTS[:4], " ".join(TEXTS * 5)]
    inputs, ours = (
        their_inputs(name, [(text,) for text in texts]),
        nlm_jax.load(name, settings={"mesh.data": 1}),
    )
    with torch.no_grad():
        expected = transformers.AutoModelForMaskedLM.from_pretrained(name)(**inputs).logits
    batch = ours.tokenizer.batch(texts)
    real = batch["segments"] > 0
    assert (batch["ids"][real].tolist(), real.shape[1] > 3 * 65) == (
        inputs["input_ids"][real].tolist(),
        True,
    )
    hidden = run(ours.encoder, batch["ids"], batch["segments"])[real]
    logits = run(ours.module.word_head, hidden, ours.encoder.embeddings)
    assert_allclose(logits, expected[real], atol=1e-4 * expected.abs().max().item(), rtol=0)


@pytest.mark.hub
def test_mpnet_gives_the_vectors_of_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-mpnet-base-v2", [*TEXTS, " ".join(TEXTS * 4)]
    ours = nlm_jax.load(name, settings={"mesh.data": 1})
    assert_allclose(ours.embed(texts), SentenceTransformer(name).encode(texts), atol=1e-5)


def test_debertas_tokenizer_is_read_from_sentencepieces_own_file(tmp_path):
    names = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    ids = {f"{name}_id": number for number, name in enumerate(names)}
    pieces = {f"{name}_piece": piece for name, piece in names.items()}
    peers.write_spm(tmp_path / "spm.model", [*TEXTS[:3], helpers.story(30)], **ids, **pieces)
    (tmp_path / "config.json").write_text('{"model_type": "deberta-v2"}')
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false, "vocab_type": "spm"}')
    for examples in ([*SINGLES, ("\uff26ilm\n \ufb01ne ",)], PAIRS):
        inputs, ours = (
            their_inputs(tmp_path, examples),
            Tokenizer.load(tmp_path).encode_all(examples, 99),
        )
        real = inputs["attention_mask"] == 1
        assert ours.ids.tolist() == inputs["input_ids"][real].tolist()
        assert ours.types.tolist() == inputs["token_type_ids"][real].tolist()
