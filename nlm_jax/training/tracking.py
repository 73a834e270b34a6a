"""Where a run's figures go besides metrics.jsonl: to TensorBoard, and to the user's trackers."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from nlm_jax import console, hosts

Tracker = Callable[[dict[str, float]], None]  # is given each line of the log, `step` among its keys


class Work(NamedTuple):
    """Of an average example, without padding."""

    tokens: float
    flops: float  # of the matrix products, forward and backward


class Meter(NamedTuple):
    work: Work
    peak_flops: float  # of all the devices

    def speeds(self, examples_per_second: float) -> dict[str, float]:
        """`mfu` is the model FLOPs utilisation (Chowdhery et al. 2022)."""
        return {
            "examples_per_second": examples_per_second,
            "tokens_per_second": examples_per_second * self.work.tokens,
            "mfu": examples_per_second * self.work.flops / self.peak_flops,
        }


@contextmanager
def tensorboard(folder: Path, first_step: int) -> Iterator[Tracker]:
    """TensorBoard hides what an earlier attempt wrote from `first_step` on."""
    if not hosts.is_first():
        yield lambda line: None
        return
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        console.warn("tensorboardX is missing, so no event files are written.")
        yield lambda line: None
        return

    def write(line: dict[str, float]) -> None:
        for name in line.keys() - {"step"}:
            writer.add_scalar(name, line[name], line["step"])

    with closing(SummaryWriter(str(folder), purge_step=first_step, flush_secs=10)) as writer:
        yield write
