"""One forward pass with all its numbers, as a page that follows it step by step."""

from dataclasses import dataclass, field
from typing import Any

from nlm_jax.report.pages import render
from nlm_jax.report.viewer import Page, packed


@dataclass(frozen=True)
class Explorer(Page):
    """This page shows `stacks`, each with its tokens and its activations by their sites' names."""

    model: str
    stacks: list[dict[str, Any]] = field(repr=False)
    output: dict[str, Any] | None = field(repr=False)  # the logits, of a model that has any

    def _page(self) -> str:
        data = packed({"stacks": self.stacks, "output": self.output})
        return render("explorer", model=self.model, data=data)

    def _height(self) -> int:
        return 760
