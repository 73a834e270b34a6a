"""Records as conversations: messages, ShareGPT, Alpaca, and a prompt with its completion."""

import json
from collections.abc import Collection

from nlm_jax.data.table import Row, Table
from nlm_jax.data.values import parse_list

Message = dict[str, str]
REQUEST = "instruction and input"
LAYOUTS = [("messages",), ("conversations",), ("prompt", "completion"), ("prompt", "response")]
LAYOUTS += [("instruction", "output"), ("instruction", "response")]
ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}


def layout_of(columns: Collection[str]) -> tuple[str, ...] | None:
    """The columns that hold a conversation. Beside a `text`, only `messages` does."""
    layouts = LAYOUTS[:1] if "text" in columns else LAYOUTS
    return next((layout for layout in layouts if {*layout} <= {*columns}), None)


def conversation(record: dict[str, str], layout: tuple[str, ...]) -> str | None:
    """Its messages as JSON, or None if one of them lacks a role or a content."""
    cells = [_request(record) if name == "instruction" else record.get(name, "") for name in layout]
    messages = _messages("system", record.get("system", "") * (layout != LAYOUTS[0]))
    try:
        for asked, answered in parse_list(record.get("history", "")) or []:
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


def _request(record: dict[str, str]) -> str:
    return "\n\n".join(filter(None, map(record.get, ("instruction", "input", "context"))))


def with_requests(table: Table) -> Table:
    """With a last column, REQUEST, that joins Alpaca's instruction and input."""

    def joined(row: Row) -> Row:
        return row._replace(cells=(*row.cells, _request(table.record(row))))

    has_both = "instruction" in table.columns and {"input", "context"} & {*table.columns}
    return table.mapped(joined, (*table.columns, REQUEST)) if has_both else table
