"""The peer's device and precision."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import transformers

Job = dict[str, Any]
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.manual_seed(0)


def precision(job: Job) -> AbstractContextManager[Any]:
    """Return the context of mixed precision, for training."""
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=job["precision"] == "bfloat16")


def loaded(kind: Any, job: Job) -> Any:
    """Load a model for inference, with the weights themselves in the job's precision."""
    return kind.from_pretrained(job["model"], dtype=job["precision"]).to(DEVICE).eval()
