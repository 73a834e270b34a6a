"""Records as conversations: messages, ShareGPT, Alpaca, and a prompt with its completion."""

import json
from collections.abc import Collection

from nlm_jax.data.table import Row, Table
from nlm_jax.data.values import parse_list

Message = dict[str, str]
REQUEST, INPUTS = "instruction and input", ("input", "context")
LAYOUTS = [("messages",), ("conversations",), ("prompt", "completion"), ("prompt", "response")]
LAYOUTS += [("instruction", "output"), ("instruction", "response")]
ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}


def layout_of(columns: Collection[str]) -> tuple[str, ...] | None:
    """The columns that hold a conversation. Beside a `text`, only `messages` does."""
    named = {name.lower(): name for name in columns}
    layouts = LAYOUTS[:1] if named.keys() & {"text", "content"} else LAYOUTS
    return next((tuple(map(named.__getitem__, one)) for one in layouts if {*one} <= {*named}), None)


def conversation(record: dict[str, str], layout: tuple[str, ...]) -> str | None:
    """Its messages as JSON, or None if one of them lacks a role or a content."""
    cells = [_joined(record, name.lower(), *INPUTS) for name in layout[:-1]]
    cells.append(record.get(layout[-1], ""))
    system = _joined(record, "system", "system_prompt") * (layout[0].lower() != "messages")
    messages = _messages("system", system)
    try:
        for asked, answered in parse_list(_joined(record, "history")) or []:
            messages += _messages("user", asked) + _messages("assistant", answered)
        for role, cell in zip(("user", "assistant"), cells, strict=False):
            messages += _messages(role, cell) if layout[1:] else map(_turn, json.loads(cell))
        kinds = {type(message[key]) for message in messages for key in ("role", "content")}
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
    return json.dumps(messages, ensure_ascii=False) if kinds == {str} and all(cells) else None


def _messages(role: str, cell: str) -> list[Message]:
    if cell.startswith('[{"') and '"role"' in cell and (turns := parse_list(cell)):
        return turns
    return [{"role": role, "content": cell}] if cell else []


def _turn(turn: Message) -> Message:
    if "from" not in turn:
        return turn
    return {"role": ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}


def _joined(record: dict[str, str], *names: str) -> str:
    cells = {name.lower(): cell for name, cell in record.items()}
    return "\n\n".join(filter(None, map(cells.get, names)))


def with_requests(table: Table) -> Table:
    """With a last column, REQUEST, that joins Alpaca's instruction and input."""

    def joined(row: Row) -> Row:
        return row._replace(cells=(*row.cells, _joined(table.record(row), "instruction", *INPUTS)))

    has_both = "instruction" in (names := {*map(str.lower, table.columns)}) and names & {*INPUTS}
    return table.mapped(joined, (*table.columns, REQUEST)) if has_both else table
