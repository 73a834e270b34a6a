"""Conversations laid out by a model's own chat template."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nlm_jax.errors import NlmError
from nlm_jax.tokenizers.classes import token_named


def render_chat(config: dict[str, Any], messages: Sequence[Mapping[str, str]], reply: bool) -> str:
    template = config.get("chat_template")
    if isinstance(template, list):  # several, by name
        template = next((t["template"] for t in template if t["name"] == "default"), None)
    if not template:
        raise NlmError("The model has no chat template.\nGive it plain text, or use a chat model.")
    named = (k for k, v in config.items() if k.endswith("_token") and isinstance(v, str | dict))
    specials = {name: token_named(config, name) for name in named}
    try:
        return _compiled(template).render(
            messages=messages, add_generation_prompt=reply, tools=None, documents=None, **specials
        )
    except (jinja2.TemplateError, TypeError) as error:
        raise NlmError(
            f"The model's chat template failed: {error}.\n"
            "Check the messages' roles, or give plain text with --set decode.chat=false."
        ) from error


class _Generation(Extension):
    """{% generation %} marks the assistant's words, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **how: Any) -> str:
    """Jinja's own filter would escape the text for HTML."""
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
