"""A file of JSON lines, each about one step of a run."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nlm_jax.files import to_json, write_text
from nlm_jax.runtime import hosts

Line = dict[str, Any]


class Log:
    """Of several hosts, the first writes."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, line: Line) -> None:
        if hosts.is_first():
            with self.path.open("a", encoding="utf-8") as file:
                file.write(to_json(line) + "\n")

    def lines(self) -> list[Line]:
        text = self.path.read_text(encoding="utf-8") if self.path.exists() else ""
        whole_lines = text.split("\n")[:-1]  # A kill may have torn the last one.
        lines = []
        for line in whole_lines:
            with suppress(ValueError):  # A power cut may leave zeros where a line was to be.
                lines.append(json.loads(line.lstrip("\0")))
        return lines

    def begin_with(self, lines: Iterable[Line], step: int) -> None:
        """Hold only those up to a step, since the later ones are about to be trained again."""
        if hosts.is_first():
            write_text(self.path, "".join(to_json(x) + "\n" for x in lines if x["step"] <= step))
