"""Which tokens of a conversation have a loss, beside Transformers' own templates and masks."""

import json
import shutil

import pytest

import nlm_jax
from nlm_jax import NlmError
from tests import helpers
from tests.helpers import INPUTS
from tests.hub import peers

pytestmark = pytest.mark.peer
ONE_DEVICE = {"mesh.data": 1}
TAGGED = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}:"
    "{% if m.role == 'assistant' %}{% generation %} {{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>\n"
    "{% endgeneration %}{% else %} {{ m.content }}</s>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
UNTAGGED = TAGGED.replace("{% generation %}", "").replace("{% endgeneration %}", "")
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return peers.write_folder("gpt2", folder, n_positions=1024, n_layer=1)


def chatting(base, tmp_path, template):
    folder = shutil.copytree(base, tmp_path / "chat")
    (folder / "chat_template.jinja").write_text(template)
    return nlm_jax.load(folder, settings=ONE_DEVICE)


def their_loss(base, conversations):
    """Each is its messages, any tools, and the number of its first message that is learned."""
    import torch
    import transformers

    model, tokenizer = peers.opened("gpt2", base), transformers.AutoTokenizer.from_pretrained(base)
    total = count = 0
    for messages, tools, first in conversations:
        options = {"chat_template": TAGGED, "tools": tools, "return_dict": True}
        found = tokenizer.apply_chat_template(
            messages, return_assistant_tokens_mask=True, return_tensors="pt", **options
        )
        before = len(tokenizer.apply_chat_template(messages[:first], **options)["input_ids"])
        labels = found["input_ids"].masked_fill(found["assistant_masks"] == 0, -100)
        labels[:, :before] = -100
        with torch.no_grad():
            tokens = (labels != -100).sum().item()
            total += model(found["input_ids"], labels=labels).loss.item() * tokens
        count += tokens
    return {"loss": pytest.approx(total / count, abs=1e-4), "tokens": count}


def records(name):
    return helpers.json_lines((INPUTS / name).read_text())


def exchange(asked, answered):
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}], None, 1


EXPECTED = {
    "turn-weight.jsonl": lambda r: (r["messages"], None, 3),
    "prompt-with-history.jsonl": lambda r: (r["prompt"] + r["completion"], None, 3),
    "disliked-replies.jsonl": lambda r: r["label"] and exchange(r["prompt"], r["completion"]),
    "role-names.jsonl": lambda r: exchange(*(m["content"] for m in r["messages"])),
    "content-parts.jsonl": lambda r: exchange(*(m["content"][0]["text"] for m in r["messages"])),
    "tool-calls.jsonl": lambda r: (r["messages"], r["tools"], 1),
    "tool-calls-null.jsonl": lambda r: (r["messages"], r["tools"], 1),
}


@pytest.mark.parametrize("template", [TAGGED, UNTAGGED], ids=["tagged", "untagged"])
def test_the_loss_follows_what_each_record_says(base, tmp_path, template):
    model = chatting(base, tmp_path, template)
    for name, conversation in EXPECTED.items():
        expected = their_loss(base, filter(None, map(conversation, records(name))))
        found = model.evaluate(INPUTS / name)
        assert {key: found[key] for key in expected} == expected, name


def test_sharegpts_calls_and_loss_flags_are_those_of_messages(base, tmp_path):
    model, (record, *_) = chatting(base, tmp_path, TAGGED), records("tool-calls.jsonl")
    asked, call, result, reply = record["messages"]
    values = asked["content"], json.dumps(call["tool_calls"][0]["function"]), result["content"]
    roles = "human", "function_call", "observation"
    turns = [{"from": role, "value": value} for role, value in zip(roles, values, strict=True)]
    turns.append({"from": "gpt", "value": reply["content"]})
    for first in (1, 3):
        turns[1]["loss"] = first == 1
        found = model.evaluate([{"conversations": turns, "tools": json.dumps(record["tools"])}])
        expected = their_loss(base, [(record["messages"], record["tools"], first)])
        assert {key: found[key] for key in expected} == expected


def test_a_template_that_drops_a_call_is_refused(base, tmp_path):
    model = chatting(base, tmp_path, PLAIN)
    for name in ("tool-calls.jsonl", "tool-calls-null.jsonl"):
        with pytest.raises(NlmError, match="leaves out a conversation's tool_calls"):
            model.evaluate(INPUTS / name)


def test_a_conversation_that_is_too_long_is_scored_in_windows(base, tmp_path):
    model, data = chatting(base, tmp_path, TAGGED), INPUTS / "turn-weight.jsonl"
    in_windows = model.evaluate(data, settings={"data.max_length": 16})
    assert in_windows["tokens"] == model.evaluate(data)["tokens"]


def test_a_base_model_learns_only_the_completion_of_a_prompt(base, tmp_path):
    data, model = INPUTS / "prompt-completion.jsonl", nlm_jax.load(base, settings=ONE_DEVICE)
    end, pairs = model.tokenizer.tokens([model.tokenizer.end_id])[0], records(data.name)
    scores = model.score([r["prompt"] for r in pairs], [r["completion"] + end for r in pairs])
    found = model.evaluate(data)
    assert found["loss"] * found["tokens"] == pytest.approx(-scores.sum(), rel=1e-4)
    trained = helpers.train(base, data, tmp_path, {"train.steps": 20}, "lm")
    assert trained.evaluate(data)["loss"] < found["loss"] - 1
    with pytest.raises(NlmError, match=r"data\.prefix is for translate"):
        choices = [{"prompt": "a film", "choices": ["fine", "dull"], "label": 0}]
        model.evaluate(choices, settings={"data.prefix": "Q: "})


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks"])
def test_a_mask_beside_token_ids_is_followed(base, mask):
    rows = records("completion-mask.jsonl")
    rows = [
        {"input_ids": [i % 300 for i in r["input_ids"]], mask: r["completion_mask"]} for r in rows
    ]
    assert nlm_jax.load(base, settings=ONE_DEVICE).evaluate(rows)["tokens"] == 18


@pytest.mark.unlisted
@pytest.mark.hub
def test_smollm2_has_a_loss_on_the_known_numbers_of_tokens():
    model = nlm_jax.load("HuggingFaceTB/SmolLM2-135M-Instruct", settings=ONE_DEVICE)
    counts = dict.fromkeys(("turn-weight", "disliked-replies", "prompt-with-history"), 37)
    for name, tokens in (counts | {"completion-mask": 18, "role-names": 32}).items():
        assert model.evaluate(INPUTS / f"{name}.jsonl")["tokens"] == tokens, name
    with pytest.raises(NlmError, match="tool_calls"):
        model.evaluate(INPUTS / "tool-calls.jsonl")
