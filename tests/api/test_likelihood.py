"""Scores of continuations, and the loss on an assistant's tokens, beside Transformers."""

import json

import numpy as np
import pytest

import nlm_jax
from nlm_jax import NlmError
from tests import helpers
from tests.hub import peers

pytestmark = pytest.mark.peer
ONE_DEVICE = {"mesh.data": 1}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAGGED = (
    "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}{% generation %} "
    "{{ m.content }}</s>\n{% endgeneration %}{% else %} {{ m.content }}</s>\n{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
UNTAGGED = TAGGED.replace("{% generation %}", "").replace("{% endgeneration %}", "")
# As Mistral's does, this one moves the system's message to the last of the user's.
MOVING = (
    "{% for m in messages[1:] %}{% if loop.revindex <= 2 and m.role == 'user' %}"
    "{{ messages[0].content }} {% endif %}" + TAGGED.removeprefix("{% for m in messages %}")
)


def chat(*texts):
    roles = ["system", *["user", "assistant"] * len(texts)]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


CHATS = [
    chat("be fine", "a film", "very dull", "the book", "quite great"),
    chat("be", "plot", "poor"),
]


def their_score(model, context, continuation, **more):
    import torch

    labels = torch.tensor([[-100] * len(context) + continuation])
    with torch.no_grad():
        loss = model(torch.tensor([context + continuation]), labels=labels, **more).loss
    return -loss.item() * len(continuation)


def their_loss(model, tokenizer, template):
    import torch

    options = {"return_assistant_tokens_mask": True, "return_tensors": "pt", "return_dict": True}
    total = count = 0
    for messages in CHATS:
        found = tokenizer.apply_chat_template(messages, chat_template=template, **options)
        labels = found["input_ids"].masked_fill(found["assistant_masks"] == 0, -100)
        with torch.no_grad():
            tokens = found["assistant_masks"].sum().item()
            total += model(found["input_ids"], labels=labels).loss.item() * tokens
        count += tokens
    return {"loss": pytest.approx(total / count, abs=1e-4), "tokens": count}


@pytest.fixture
def chats(tmp_path):
    path = tmp_path / "chats.jsonl"
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in CHATS))
    return path


@pytest.mark.parametrize("tagged", [TAGGED, MOVING], ids=["plain", "moving"])
@pytest.mark.parametrize("has_tags", [True, False])
def test_the_loss_is_on_the_tokens_that_transformers_marks(tmp_path, chats, tagged, has_tags):
    import transformers

    folder = peers.write_folder("llama", tmp_path / "start", max_position_embeddings=128)
    untagged = tagged.replace("{% generation %}", "").replace("{% endgeneration %}", "")
    helpers.edit_json(
        folder / "tokenizer_config.json", chat_template=tagged if has_tags else untagged
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = their_loss(peers.opened("llama", folder), tokenizer, tagged)
    found = nlm_jax.load(folder, settings=ONE_DEVICE).evaluate(chats)
    assert {name: found[name] for name in expected} == expected


def test_training_keeps_conversations_whole_and_learns_only_the_replies(tmp_path, chats, capsys):
    folder = peers.write_folder("llama", tmp_path / "start", max_position_embeddings=2048)
    helpers.edit_json(folder / "tokenizer_config.json", chat_template=UNTAGGED)
    with chats.open("a") as file:
        file.write(json.dumps({"messages": chat("be", "a film " * 200, "dull")}))
    start = nlm_jax.load(folder, settings=ONE_DEVICE)

    def first_loss(name, settings):
        usual = {"train.steps": 1, "data.eval_share": 0, "model.dropout": 0, "train.batch_size": 3}
        helpers.train(folder, chats, tmp_path / name, usual | settings, "lm")
        return pytest.approx(helpers.logged(tmp_path / name)[0]["loss"], abs=1e-4)

    replies, every = start.evaluate(chats), start.evaluate(chats, settings={"train.loss_on": "all"})
    assert (
        first_loss("replies", {}) == replies["loss"] != first_loss("all", {"train.loss_on": "all"})
    )
    assert first_loss("all", {"train.loss_on": "all"}) == every["loss"]
    assert "conversation(s) in" not in capsys.readouterr().err
    first_loss("short", {"data.max_length": 128})
    assert "1 of 3 conversation(s)" in capsys.readouterr().err
    chats.write_text(json.dumps({"messages": chat("be", "a film")}))
    with pytest.raises(NlmError, match="no reply of the assistant"):
        first_loss("none", {})


@pytest.mark.hub
def test_a_published_chat_model_has_transformers_scores_and_loss(chats):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    ours, encode = nlm_jax.load(SMOL, settings=ONE_DEVICE), tokenizer.encode
    asked = tokenizer.apply_chat_template(CHATS[1][:2], add_generation_prompt=True, tokenize=False)
    pairs = [("The capital of France is", " Paris"), (asked, "It is poor.")]
    expected = [their_score(theirs, encode(a), encode(b)) for a, b in pairs]
    prompts = [pairs[0][0], CHATS[1][:2], "The capital of France is "]
    found = ours.score(prompts, [" Paris", "It is poor.", "Paris"])
    assert found == pytest.approx([*expected, expected[0]], abs=1e-3)

    tagged = (
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|im_end|>\n{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
    )
    expected, found = their_loss(theirs, tokenizer, tagged), ours.evaluate(chats)
    assert {name: found[name] for name in expected} == expected


def test_many_pairs_are_scored_as_each_alone_and_the_likeliest_choice_is_the_answer(tmp_path):
    folder = peers.write_folder("gpt2", tmp_path / "model")
    ours, theirs = nlm_jax.load(folder), peers.opened("gpt2", folder)
    texts = [text[:14].strip() for text, _ in helpers.reviews(36)]
    rows = [(*texts[at : at + 3], at % 2) for at in range(0, 36, 3)]
    pairs = [(row[0], f" {choice}") for row in rows for choice in row[1:3]]
    encode = ours.tokenizer.encode
    expected = [their_score(theirs, encode(a), encode(a + b)[len(encode(a)) :]) for a, b in pairs]
    assert ours.score(*zip(*pairs, strict=True)) == pytest.approx(expected, abs=1e-3)
    assert ours.score(pairs[0][0], ["", pairs[0][1]]) == pytest.approx([0, expected[0]], abs=1e-3)

    file = helpers.write_csv(tmp_path / "choose.csv", [("question", "A", "B", "label"), *rows])
    sums, right = np.reshape(expected, (-1, 2)), [row[3] for row in rows]
    by_length = sums / [[len(choice) for choice in row[1:3]] for row in rows]
    (found,) = helpers.json_lines(helpers.nlm("eval", folder, "--data", file, "--json").stdout)
    assert found["accuracy"] == np.mean(sums.argmax(1) == right)
    assert (found["accuracy_norm"], found["rows"]) == (np.mean(by_length.argmax(1) == right), 12)
    with pytest.raises(NlmError, match="with its continuation"):
        ours.score("a", " film" * 500)


def test_a_translation_is_scored_to_its_end_token(tmp_path):
    import torch

    folder = peers.write_folder("t5", tmp_path)
    ours, pairs = (
        nlm_jax.load(folder),
        [("a very fine film", "great"), ("dull", "the plot is poor")],
    )
    for (source, target), found in zip(pairs, ours.score(*zip(*pairs, strict=True)), strict=True):
        ids, labels = (torch.tensor([ours.tokenizer.encode(text)]) for text in (source, target))
        with torch.no_grad():
            loss = peers.opened("t5", folder)(ids, labels=labels).loss.item()
        assert found == pytest.approx(-loss * labels.numel(), abs=1e-3)
