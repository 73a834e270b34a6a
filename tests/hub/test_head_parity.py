"""The heads for masks, tags, answers and choices, beside Transformers'."""

import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nlm_jax
from nlm_jax import hub
from nlm_jax.config.run import DataConfig, RunConfig
from nlm_jax.data.batching.packing import EMPTY
from nlm_jax.tasks import task_named
from nlm_jax.tasks.mlm.masked_text import pre_training_loss
from tests import helpers

pytestmark = pytest.mark.peer
CLASSES = {
    "tag": "AutoModelForTokenClassification",
    "answer": "AutoModelForQuestionAnswering",
    "choose": "AutoModelForMultipleChoice",
}
TAGS = ["O", "B-A", "I-A"]


def random_model(kind, class_name, folder, **options):
    import torch
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["intermediate_size"] = 24
    config = transformers.AutoConfig.for_model(kind, vocab_size=25, **sizes, **options)
    torch.manual_seed(0)
    model = getattr(transformers, class_name).from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(helpers.VOCABULARY))
    return model


def their_spans(model, ids):
    import torch

    with torch.no_grad():
        outputs = model(input_ids=torch.tensor(ids))
    return torch.stack([outputs.start_logits, outputs.end_logits], -1)


def padded(tokenizer, *texts):
    return dict(tokenizer(*texts, padding=True, return_tensors="pt"))


def tag_case(tokenizer, torch):
    records = [
        {"tokens": ["a", "films", "plot"], "tags": ["O", "I-A", "I-A"]},
        {"tokens": ["it", "is"], "tags": ["I-A", "O"]},
    ]
    labels = torch.tensor([[-100, 0, 1, -100, 2, -100], [-100, 1, 0, -100, -100, -100]])
    return records, padded(tokenizer, ["a films plot", "it is"]) | {"labels": labels}


def answer_case(tokenizer, torch):
    # As long as each other, since Transformers lets padding into its softmax.
    texts = ["the plot", "a book"], ["it was dull films", "fine is it very poor"]
    records = [
        {"question": question, "context": context, "answer": answer}
        for question, context, answer in zip(*texts, ["dull films", "fine"], strict=True)
    ]
    ends = {"start_positions": torch.tensor([6, 4]), "end_positions": torch.tensor([8, 4])}
    return records, padded(tokenizer, *texts) | ends


def choose_case(tokenizer, torch):
    records = [
        {"prompt": "it was", "choices": ["fine", "very dull"], "label": 1},
        {"prompt": "a", "choices": ["book", "film"], "label": 0},
    ]
    inputs = padded(tokenizer, ["it was"] * 2 + ["a"] * 2, ["fine", "very dull", "book", "film"])
    return records, {k: v.view(2, 2, -1) for k, v in inputs.items()} | {
        "labels": torch.tensor([1, 0])
    }


def classify_case(tokenizer, torch):
    records = [{"text": "a film", "labels": ["O", "I-A"]}, {"text": "it", "labels": []}]
    labels = torch.tensor([[1.0, 0, 1], [0, 0, 0]])
    return records, padded(tokenizer, ["a film", "it"]) | {"labels": labels}


@pytest.mark.parametrize("case", [tag_case, answer_case, choose_case, classify_case])
def test_a_packed_batch_has_the_loss_of_transformers_padded_one(case, tmp_path):
    import torch
    import transformers

    name = case.__name__.removesuffix("_case")
    labels = {"id2label": dict(enumerate(TAGS))} if name in ("tag", "classify") else {}
    labels |= {"problem_type": "multi_label_classification"} if name == "classify" else {}
    class_name = CLASSES.get(name, "AutoModelForSequenceClassification")
    theirs = random_model("bert", class_name, tmp_path, **labels)
    records, inputs = case(transformers.AutoTokenizer.from_pretrained(tmp_path), torch)
    (data := tmp_path / "data.json").write_text(json.dumps(records))
    expected, ours = theirs(**inputs).loss.item(), nlm_jax.load(tmp_path, settings={"mesh.data": 1})
    assert ours.evaluate(data)["loss"] == pytest.approx(expected, abs=1e-5)

    task = task_named(name).for_model(hub.open_model(str(tmp_path)))
    examples = task_named(name).read(str(data), DataConfig(), None).examples
    rows = task.encode(examples, hub.open_model(str(tmp_path)), 32, RunConfig(name))
    batch = rows.fill(np.array([[1, 0, EMPTY], [EMPTY] * 3]), 32)
    total, weight = jax.jit(lambda: task.loss(ours.module, batch, None))()
    assert total / weight == pytest.approx(expected, abs=1e-5)


def test_an_answer_is_the_best_of_all_spans_that_are_short_enough(tmp_path):
    import torch

    theirs, context = random_model("bert", CLASSES["answer"], tmp_path), helpers.FILLER
    ours = nlm_jax.load(tmp_path, settings={"mesh.data": 1})
    ids = np.array([ours.tokenizer.encode("a", " ".join(context))])
    theirs.bert.embeddings.token_type_ids = torch.arange(512)[None].ge(3).long()
    starts, ends = their_spans(theirs, ids)[0].softmax(0)[3:-1].T.tolist()
    for longest in (1, 30):
        spans = [(s, e) for s in range(12) for e in range(s, min(s + longest, 12))]
        first, last = max(spans, key=lambda span: starts[span[0]] * ends[span[1]])
        found = ours("a", " ".join(context), settings={"decode.max_answer_tokens": longest})
        assert found["answer"] == " ".join(context[first : last + 1])
        assert found["score"] == pytest.approx(starts[first] * ends[last], rel=1e-4)


def test_the_pre_training_loss_is_transformers_sum_of_two_means(tmp_path):
    import torch

    from nlm_jax.data.layouts.corpus import read_corpus
    from nlm_jax.tasks.mlm.masked_text import MaskedText
    from nlm_jax.tasks.mlm.spans import Spans, tokenised

    theirs, folder = (
        random_model("bert", "AutoModelForPreTraining", tmp_path),
        hub.open_model(str(tmp_path)),
    )
    (tmp_path / "text.txt").write_text(helpers.story(30))
    corpus = read_corpus(str(tmp_path / "text.txt"), DataConfig())
    text = tokenised(corpus, range(corpus.characters), folder.tokenizer, False)
    masked = MaskedText([Spans(text, folder.tokenizer, 32, True)], folder, 0.15)

    rows = masked.fill(np.arange(6)[:, None], 32, [0])
    inputs, real, labels = rows["inputs"], rows["weights"] > 0, np.full((6, 32), -100)
    labels[np.nonzero(real)[0], inputs["masked"][real]] = rows["targets"][real]
    arrays = inputs["ids"], inputs["segments"], inputs["types"], labels, rows["orders"][:, 0]
    names = "input_ids", "attention_mask", "token_type_ids", "labels", "next_sentence_label"
    expected = theirs(
        **{n: torch.tensor(a).long() for n, a in zip(names, arrays, strict=True)}
    ).loss

    packed, model = masked.fill(np.arange(6).reshape(2, 3), 96, [0]), nlm_jax.load(tmp_path).module
    total, weight = jax.jit(lambda: pre_training_loss(model, packed, None))()
    assert total / weight == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.hub
def test_bert_bases_mask_and_next_sentence_logits_match():
    import torch
    import transformers

    name = "google-bert/bert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    first = "The capital of France is [MASK]."
    inputs = padded(
        tokenizer, [first] * 2, ["It lies on the [MASK].", "Penguins cannot [MASK] far."]
    )
    with torch.no_grad():
        expected = transformers.BertForPreTraining.from_pretrained(name)(**inputs)
    is_mask = inputs["input_ids"] == tokenizer.mask_token_id
    ours, masked = nlm_jax.load(name, settings={"mesh.data": 1}), is_mask.nonzero()[:, 1].view(2, 2)
    arrays = [inputs[key].numpy() for key in ("input_ids", "attention_mask", "token_type_ids")]
    words, orders = ours.module(*arrays, masked=masked.numpy())
    assert_allclose(words.reshape(4, -1), expected.prediction_logits[is_mask], atol=1e-4, rtol=0)
    assert_allclose(orders, expected.seq_relationship_logits, atol=1e-4, rtol=0)

    fills = ours(first, "It lies on the [MASK].")["fills"]
    scores, ids = expected.prediction_logits[0, masked[0]].softmax(-1).topk(5)
    assert [[f["token"] for f in some] for some in fills] == list(
        map(tokenizer.convert_ids_to_tokens, ids)
    )
    assert_allclose([[f["score"] for f in some] for some in fills], scores, atol=1e-4)


@pytest.mark.hub
@pytest.mark.data
def test_a_published_tagger_and_answerer_score_as_in_transformers(glue, tmp_path):
    from experiments import published

    sentences = (glue.parent / "conll2003/eng.testb").read_text().split("\n\n")
    (tmp_path / "tags").write_text("\n\n".join(sentences[::60]))
    published.first_questions(glue.parent / "squad_v1.1/dev-v1.1.json", 12, tmp_path / "squad.json")
    for found in (
        published.both("tag", published.TAGGER, tmp_path / "tags"),
        published.both("answer", published.ANSWERER, tmp_path / "squad.json"),
    ):
        assert found["nlm_jax"]["f1"] == pytest.approx(found["transformers_f1"])
        assert found["nlm_jax"]["f1"] > 0.7
