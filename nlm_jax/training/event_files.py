"""TensorBoard's event files."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from nlm_jax.training.interface import Tracker


@contextmanager
def tensorboard(folder: Path, first_step: int) -> Iterator[Tracker]:
    """Open an event file, which hides what an earlier attempt wrote from `first_step` on."""
    with _without_pytorch():
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event

    def write(line: dict[str, float]) -> None:
        values = [{"tag": name, "simple_value": v} for name, v in line.items() if name != "step"]
        add(int(line["step"]), summary={"value": values})

    def add(step: int, **what: object) -> None:
        writer.write_event(Event(wall_time=time.time(), step=step, **what))
        writer.flush()

    folder.mkdir(exist_ok=True)
    # SummaryWriter writes in a thread, where a full disk would hang the run.
    with closing(EventsWriter(str(folder / "events"), f".{os.getpid()}")) as writer:
        add(first_step, session_log={"status": "START"})
        yield write


@contextmanager
def _without_pytorch() -> Iterator[None]:
    """Keep tensorboardX from importing PyTorch, which takes seconds and 200 MB."""
    is_hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["torch"]
