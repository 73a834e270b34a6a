"""TensorBoard's event files, for numbers alone.

The libraries that write them import PyTorch if it is there, which takes seconds and 200 MB.
"""

import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import google_crc32c

from nlm_jax import hosts
from nlm_jax.training.tracking import Tracker


@contextmanager
def tensorboard(folder: Path, first_step: int) -> Iterator[Tracker]:
    """TensorBoard hides what an earlier attempt wrote from `first_step` on."""
    if not hosts.is_first():
        yield lambda line: None
        return

    def write(line: dict[str, float]) -> None:
        values = (
            _field(1, _field(1, name.encode()) + b"\x15" + struct.pack("<f", value))
            for name, value in line.items()
            if name != "step" and abs(value) < 3e38
        )
        file.write(_event(int(line["step"]), _field(5, b"".join(values))))

    folder.mkdir(exist_ok=True)
    with (folder / f"events.out.tfevents.{time.time():.0f}.{os.getpid()}").open("ab", 0) as file:
        file.write(_event(0, _field(3, b"brain.Event:2")))
        file.write(_event(first_step, _field(7, b"\x08\x01")))  # a session starts
        yield write


def _event(step: int, what: bytes) -> bytes:
    """A record that holds an Event, in protocol buffers: its time, its step, and `what`."""
    event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _varint(step) + what
    return _checked(struct.pack("<Q", len(event))) + _checked(event)


def _field(number: int, contents: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(contents)) + contents


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _checked(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
