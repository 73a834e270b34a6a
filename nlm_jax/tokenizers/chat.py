"""Conversations laid out by a model's own chat template."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nlm_jax.errors import NlmError
from nlm_jax.tokenizers.loading import token_named


def render_chat(config: dict[str, Any], messages: Sequence[Mapping[str, str]], reply: bool) -> str:
    template = config.get("chat_template")
    if isinstance(template, list):  # several, by name
        template = next((t["template"] for t in template if t["name"] == "default"), None)
    if not template:
        raise NlmError("The model has no chat template.\nGive it plain text, or use a chat model.")
    specials = {name: token_named(config, name) or "" for name in ("bos_token", "eos_token")}
    try:
        return _compiled(template).render(
            messages=messages, add_generation_prompt=reply, tools=None, **specials
        )
    except (jinja2.TemplateError, TypeError) as error:
        raise NlmError(
            f"The model's chat template failed: {error}.\n"
            "Check the messages' roles, or give plain text with --set decode.chat=false."
        ) from error


@lru_cache(maxsize=4)
def _compiled(template: str) -> jinja2.Template:
    # A template comes with a download, so it gets no access to Python.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, **how: json.dumps(value, ensure_ascii=False, **how)
    helpers = {"raise_exception": _refuse, "strftime_now": lambda form: f"{datetime.now():{form}}"}
    return sandbox.from_string(template, globals=helpers)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
