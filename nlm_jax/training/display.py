"""The progress bar, or plain lines now and then where stderr is not a terminal."""

import time
from datetime import timedelta
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from nlm_jax import console

SECONDS_BETWEEN_LINES = 30
SHOWN = {
    "examples_per_second": "{:,.1f} examples/s",
    "tokens_per_second": "{:,.0f} tokens/s",
    "mfu": "MFU {:.0%}",
}


class Display:
    def __init__(self, start: int, steps: int) -> None:
        self._steps = steps
        self._live = console.can_animate()
        self._bar = Progress(
            TextColumn("{task.description:<10}"),
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TextColumn("{task.fields[numbers]}"),
            console=console.stderr,
            refresh_per_second=2,
            redirect_stdout=False,
            transient=True,
        )
        self._task = self._bar.add_task("", total=steps, completed=start, numbers="")
        self._last_line = -float("inf")
        self._loss: float | None = None

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def activity(self, name: str) -> None:
        self._bar.update(self._task, description=name)

    def advance(self, step: int, loss: float, speeds: dict[str, float], left: float) -> None:
        self._loss = loss if self._loss is None else 0.9 * self._loss + 0.1 * loss
        rates = "  ".join(SHOWN[name].format(value) for name, value in speeds.items())
        numbers = f"loss {self._loss:.4g}  {rates}  {timedelta(seconds=round(left))} left"
        self._bar.update(self._task, description="training", completed=step, numbers=numbers)
        due = time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES or step == self._steps
        if due and not self._live:
            self._last_line = time.monotonic()
            console.say(f"step {step}/{self._steps}  {numbers}")
