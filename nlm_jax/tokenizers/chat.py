"""Conversations laid out by a model's own chat template."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nlm_jax.errors import NlmError
from nlm_jax.tokenizers.classes import Config, named_tokens, token_named

Messages = Sequence[Mapping[str, Any]]
NO_TEMPLATE = "The model has no chat template.\nGive it plain text, or use a chat model."
OPENS, CLOSES = "\ufdd0", "\ufdd1"  # Unicode keeps these for a program's own use.


@dataclass(frozen=True)
class Chat:
    """A conversation, with the tokenizer's config whose template lays it out."""

    config: Config
    messages: Messages
    options: dict[str, Any]  # the template's other inputs, such as tools

    def render(self, reply: bool = False, opens: str = "", closes: str = "") -> str:
        """Lay it out, with these marks around what the template tags as the assistant's."""
        template = self.config.get("chat_template")
        if isinstance(template, list):  # several, by name
            template = next((t["template"] for t in template if t["name"] == "default"), None)
        if not template:
            raise NlmError(NO_TEMPLATE)
        inputs = {name: token_named(self.config, name) for name in named_tokens(self.config)}
        inputs |= {"tools": None, "documents": None} | self.options
        turns = {"messages": self.messages, "add_generation_prompt": reply}
        try:
            return _compiled(template).render(inputs | turns, _opens=opens, _closes=closes)
        except (jinja2.TemplateError, TypeError) as error:
            raise NlmError(
                f"The model's chat template failed: {error}.\n"
                "Check the messages' roles, or give plain text with --set decode.chat=false."
            ) from error

    @cached_property
    def whole(self) -> str:
        return self.render()

    def check_nothing_is_dropped(self) -> None:
        """Refuse a template that leaves out a call or tools, whose results would then be facts."""
        calls = [n for n, message in enumerate(self.messages) if message.get("tool_calls")]
        whole = self.whole if calls or self.options else ""
        dropped = ["tool_calls" for n in calls if self._without_calls(n).whole == whole]
        for name in sorted(self.options.keys() & {"tools", "documents"}):
            if replace(self, options=self.options | {name: None}).whole == whole:
                dropped.append(name)
        if dropped:
            raise NlmError(
                f"The model's chat template leaves out a conversation's {dropped[0]}.\n"
                "Choose a model whose template writes them, or remove such conversations."
            )

    def _without_calls(self, number: int, **changes: str) -> "Chat":
        messages = list(self.messages)
        plain = {key: value for key, value in messages[number].items() if key != "tool_calls"}
        messages[number] = plain | changes
        return replace(self, messages=messages)

    def unlearned_spans(self, reply_end: str) -> list[range]:
        """Return the characters of the replies that have a `weight` of 0."""
        numbers = (n for n, message in enumerate(self.messages) if message.get("weight") == 0)
        return [self._reply(number, reply_end) for number in numbers]

    def assistant_spans(self, reply_end: str) -> list[range]:
        """Return the characters of the laid-out conversation that are the assistant's, to learn.

        Without {% generation %} tags, a reply is all that it adds to the prompt that asks for it.
        """
        pieces = re.split(f"[{OPENS}{CLOSES}]", self.render(opens=OPENS, closes=CLOSES))
        if len(pieces) > 1 and "".join(pieces) == self.whole:
            ends = list(accumulate(map(len, pieces)))
            left = self.unlearned_spans(reply_end)
            spans = map(range, ends[:-1:2], ends[1::2])
            return [s for s in spans if all(s.stop <= u.start or u.stop <= s.start for u in left)]
        replies = (n for n, message in enumerate(self.messages) if message["role"] == "assistant")
        return [self._reply(n, reply_end) for n in replies if self.messages[n].get("weight") != 0]

    def _reply(self, number: int, reply_end: str) -> range:
        if number:
            prompt = replace(self, messages=self.messages[:number]).render(reply=True)
            so_far = replace(self, messages=self.messages[: number + 1]).whole
            if self.whole.startswith(so_far) and so_far.startswith(prompt):
                return range(len(prompt), len(so_far))
        # Qwen3, Mistral and others lay out a turn differently once more turns follow it.
        head, found, tail = self._without_calls(number, content=OPENS).whole.partition(OPENS)
        if not (found and self.whole.endswith(tail)):
            raise NlmError(
                "The model's chat template does not show where the assistant's words are.\n"
                "Put {% generation %} tags around them in it, or set train.loss_on=all."
            )
        closing = re.match(rf"\s*{re.escape(reply_end)}\n?", tail)
        end = len(self.whole) - len(tail) + (closing.end() if closing else 0)
        return range(len(os.path.commonprefix([head, self.whole])), end)  # noqa: RUF071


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
