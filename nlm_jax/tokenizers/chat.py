"""Conversations laid out by a model's own chat template."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import accumulate
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nlm_jax.errors import NlmError
from nlm_jax.tokenizers.classes import named_tokens, token_named

Messages = Sequence[Mapping[str, Any]]
OPTIONS = "template inputs"  # under which a config holds a conversation's tools and the like
OPENS, CLOSES = "\ufdd0", "\ufdd1"  # Unicode keeps these for a program's own use.


def render_chat(
    config: dict[str, Any], messages: Messages, reply: bool, marks: tuple[str, str] = ("", "")
) -> str:
    """Lay out a conversation. The `marks` go around what the template tags as the assistant's."""
    template = config.get("chat_template")
    if isinstance(template, list):  # several, by name
        template = next((t["template"] for t in template if t["name"] == "default"), None)
    if not template:
        raise NlmError("The model has no chat template.\nGive it plain text, or use a chat model.")
    specials = {name: token_named(config, name) for name in named_tokens(config)}
    options = {"tools": None, "documents": None} | config.get(OPTIONS, {})
    options |= {"messages": messages, "add_generation_prompt": reply}
    try:
        return _compiled(template).render(specials | options, _opens=marks[0], _closes=marks[1])
    except (jinja2.TemplateError, TypeError) as error:
        raise NlmError(
            f"The model's chat template failed: {error}.\n"
            "Check the messages' roles, or give plain text with --set decode.chat=false."
        ) from error


def check_nothing_is_dropped(config: dict[str, Any], messages: Messages) -> None:
    """Refuse a template that leaves out a call or the tools, whose results would then be facts."""
    options = config.get(OPTIONS, {})
    calls = [number for number, message in enumerate(messages) if message.get("tool_calls")]
    whole = render_chat(config, messages, False) if calls or options else ""
    dropped = []
    for number in calls:
        if render_chat(config, _without_calls(messages, number), False) == whole:
            dropped.append("tool_calls")
    for name in sorted(options.keys() & {"tools", "documents"}):
        if render_chat(config | {OPTIONS: options | {name: None}}, messages, False) == whole:
            dropped.append(name)
    if dropped:
        raise NlmError(
            f"The model's chat template leaves out a conversation's {dropped[0]}.\n"
            "Choose a model whose template writes them, or remove such conversations."
        )


def _without_calls(messages: Messages, number: int, **changes: str) -> Messages:
    plain = {key: value for key, value in messages[number].items() if key != "tool_calls"}
    return [*messages[:number], plain | changes, *messages[number + 1 :]]


def unlearned_spans(config: dict[str, Any], messages: Messages, reply_end: str) -> list[range]:
    """Return the characters of the replies that have a `weight` of 0."""
    numbers = [number for number, message in enumerate(messages) if message.get("weight") == 0]
    whole = render_chat(config, messages, False) if numbers else ""
    return [_reply(config, messages, number, whole, reply_end) for number in numbers]


def assistant_spans(config: dict[str, Any], messages: Messages, reply_end: str) -> list[range]:
    """Return the characters of the laid-out conversation that are the assistant's, to learn.

    Without {% generation %} tags, a reply is all that it adds to the prompt that asks for it.
    """
    whole = render_chat(config, messages, False)
    pieces = re.split(f"[{OPENS}{CLOSES}]", render_chat(config, messages, False, (OPENS, CLOSES)))
    if len(pieces) > 1 and "".join(pieces) == whole:
        ends = list(accumulate(map(len, pieces)))
        unlearned = unlearned_spans(config, messages, reply_end)
        spans = map(range, ends[:-1:2], ends[1::2])
        return [s for s in spans if all(s.stop <= u.start or u.stop <= s.start for u in unlearned)]
    replies = (
        n for n, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight") != 0
    )
    return [_reply(config, messages, number, whole, reply_end) for number in replies]


def _reply(
    config: dict[str, Any], messages: Messages, number: int, whole: str, reply_end: str
) -> range:
    if number:
        prompt = render_chat(config, messages[:number], True)
        so_far = render_chat(config, messages[: number + 1], False)
        if whole.startswith(so_far) and so_far.startswith(prompt):
            return range(len(prompt), len(so_far))
    # Qwen3, Mistral and others lay out a turn differently once more turns follow it.
    stand_in = _without_calls(messages, number, content=OPENS)
    head, found, tail = render_chat(config, stand_in, False).partition(OPENS)
    if not (found and whole.endswith(tail)):
        raise NlmError(
            "The model's chat template does not show where the assistant's words are.\n"
            "Put {% generation %} tags around them in it, or set train.loss_on=all."
        )
    closing = re.match(rf"\s*{re.escape(reply_end)}\n?", tail)
    end = len(whole) - len(tail) + (closing.end() if closing else 0)
    return range(len(os.path.commonprefix([head, whole])), end)  # noqa: RUF071


class _Generation(Extension):
    """{% generation %} marks the assistant's words, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        opens, closes = (nodes.Output([nodes.Name(n, "load")]) for n in ("_opens", "_closes"))
        return [opens, *body, closes]


def _to_json(value: Any, ensure_ascii: bool = False, **how: Any) -> str:
    """Write JSON as it is, since Jinja's own filter would escape the text for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **how)


@lru_cache(maxsize=4)
def _compiled(template: str) -> jinja2.Template:
    # A template comes with a download, so it gets no access to Python.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    sandbox.filters["tojson"] = _to_json
    helpers = {"raise_exception": _refuse, "strftime_now": lambda form: f"{datetime.now():{form}}"}
    return sandbox.from_string(template, globals=helpers)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
