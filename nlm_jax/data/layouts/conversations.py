"""Records as conversations: messages, ShareGPT, Alpaca, and a prompt with its completion."""

import json
import re
from collections.abc import Collection
from typing import Any

from nlm_jax.data.formats.screening import OF_THE_LOSS, is_marked_wrong
from nlm_jax.data.formats.text import verbatim
from nlm_jax.data.formats.values import Nested, parse_list, parse_number, with_types
from nlm_jax.data.reading import Row, Table

Message = dict[str, Any]
REQUEST = "instruction and input"
INPUTS = ("input", "context")
LAYOUTS = [("messages",), ("conversations",), ("prompt", "completion"), ("prompt", "response")]
LAYOUTS += [("instruction", "output"), ("instruction", "response")]
ROLES = {"human": "user", "observation": "tool", "function_response": "tool", "function": "tool"}
ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant")
NO_CONVERSATION = "a message lacks its role or its content"
OPTIONS = "chat_template_kwargs."


class BadConversation(Exception):
    """A record is not a conversation, for the reason that the error's text gives."""


def layout_of(columns: Collection[str]) -> tuple[str, ...] | None:
    """Return the columns that hold a conversation. Beside a `text`, only `messages` does."""
    named = {name.lower(): name for name in columns}
    layouts = LAYOUTS[:1] if named.keys() & {"text", "content"} else LAYOUTS
    return next((tuple(map(named.__getitem__, one)) for one in layouts if {*one} <= {*named}), None)


def conversation(record: dict[str, str], layout: tuple[str, ...]) -> tuple[str, bool]:
    """Return a record's messages as JSON, and whether any has a `weight` of 0, and so no loss.

    If the chat template is also to be given tools or the like, the messages are in an object.
    """
    try:
        messages = _messages_in(record, layout)
        options = _for_the_template(record)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise BadConversation(NO_CONVERSATION) from None
    if _is_unlearned(record):
        messages = list(map(_unlearned, messages))
    text = json.dumps({"messages": messages} | options if options else messages, ensure_ascii=False)
    return text, any(message.get("weight") == 0 for message in messages)


def parsed(text: str) -> tuple[list[Message], dict[str, Any]]:
    """Return the messages and the template's other inputs, from what `conversation` gave."""
    found = json.loads(text)
    return (found, {}) if isinstance(found, list) else (found.pop("messages"), found)


def _messages_in(record: dict[str, str], layout: tuple[str, ...]) -> list[Message]:
    messages = []
    if layout[0].lower() != "messages" and (system := _joined(record, "system", "system_prompt")):
        messages.append({"role": "system", "content": system})
    for asked, answered in parse_list(_joined(record, "history")) or []:
        messages += _turns("user", asked) + _turns("assistant", answered)
    last = record.get(layout[-1], "")
    if len(layout) == 1:
        messages += map(_turn, _list_in(last))
    else:
        prompt = _joined(record, layout[0].lower(), *INPUTS)
        if not (prompt and last):
            raise BadConversation(NO_CONVERSATION)
        if layout[0].lower() == "prompt":  # A base model needs the space between the two.
            prompt, last = verbatim(prompt), verbatim(last)
        messages += [*map(_unlearned, _turns("user", prompt)), *_turns("assistant", last)]
    if not messages:
        raise BadConversation(NO_CONVERSATION)
    return messages


def _for_the_template(record: dict[str, str]) -> dict[str, Any]:
    cells = {name: record.get(name, "") for name in ("tools", "documents", "functions")}
    # Only a list of objects is for the template. A file's name, say, is a note about the record.
    options = {n: _list_in(cell) for n, cell in cells.items() if re.match(r'\[\s*\{\s*"', cell)}
    if functions := options.pop("functions", None):
        options["tools"] = [{"type": "function", "function": one} for one in functions]
    flags = {"true": True, "false": False}
    named = ((name, cell) for name, cell in record.items() if name.startswith(OPTIONS) and cell)
    return options | {name.removeprefix(OPTIONS): flags.get(cell, cell) for name, cell in named}


def _list_in(cell: str) -> list[Any]:
    return with_types(cell) if isinstance(cell, Nested) else json.loads(cell)


def _turns(role: str, cell: str) -> list[Message]:
    if cell.startswith('[{"') and '"role"' in cell and parse_list(cell):
        return list(map(_turn, _list_in(cell)))
    return [{"role": role, "content": cell}] if cell else []


def _turn(turn: Message) -> Message:
    """Return a message in the form that chat templates take."""
    if "from" in turn:
        rest = {key: value for key, value in turn.items() if key in OF_THE_LOSS}
        turn = {"role": turn["from"], "content": turn["value"]} | rest
    role = turn["role"].strip().lower()
    content = turn.get("content")
    # Parquet gives each message the fields of all the others, as nulls.
    message = {key: value for key, value in turn.items() if value is not None}
    if role == "function_call":
        calls = json.loads(str(content))
        content = ""
    else:
        calls = message.pop("function_call", [])
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    if isinstance(content, list):
        if any(part.get("type", "text") != "text" for part in content):
            raise BadConversation("a message has a part that is not text")
        content = "".join(part["text"] for part in content)
    elif content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str | int | float):
        raise BadConversation(NO_CONVERSATION)
    message |= {"role": ROLES.get(role, role), "content": str(content)}
    return _unlearned(message) if _is_unlearned(message) else message


def _is_unlearned(fields: dict[str, Any]) -> bool:
    if parse_number(str(fields.get("weight"))) not in (None, 0, 1):
        raise BadConversation("a weight is neither 0 nor 1")
    return is_marked_wrong({key: str(value) for key, value in fields.items()})


def _unlearned(message: Message) -> Message:
    return message | {"weight": 0} if message["role"] == "assistant" else message


def _joined(record: dict[str, str], *names: str) -> str:
    cells = {name.lower(): cell for name, cell in record.items()}
    first, *others = [*filter(None, map(cells.get, names))] or [""]
    return "\n\n".join([first, *others]) if others else first  # A lone cell keeps its class.


def with_requests(table: Table) -> Table:
    """Add a last column, REQUEST, that joins Alpaca's instruction and input."""

    def joined(row: Row) -> Row:
        return row._replace(cells=(*row.cells, _joined(table.record(row), "instruction", *INPUTS)))

    has_both = "instruction" in (names := {*map(str.lower, table.columns)}) and names & {*INPUTS}
    return table.mapped(joined, (*table.columns, REQUEST)) if has_both else table
