"""What may change when a run resumes, and the refusal of anything else."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from nlm_jax.config.run import RunConfig
from nlm_jax.config.settings import CODE, KEYS, as_settings
from nlm_jax.errors import NlmError

MAY_CHANGE = {key for key in KEYS if key.startswith("mesh.")} | {
    f"train.{name}"
    for name in (
        "accumulate",
        "rematerialize",
        "attention_kernel",
        "export_dtype",
        "profile",
        "log_every",
        "checkpoint_every",
    )
}


def changed_settings(
    config: RunConfig, before: dict[str, Any], ignored: Collection[str] = ()
) -> list[str]:
    """Describe each setting that differs from the stored one."""
    no_code = dict.fromkeys(CODE, "none")
    now, before = no_code | json.loads(json.dumps(as_settings(config))), no_code | before
    return [
        f"{key} was {_shown(before[key])}, and is now {_shown(value)}"
        for key, value in now.items()
        if key not in MAY_CHANGE and key not in ignored and before.get(key, value) != value
    ]


def refuse_changes(out: str, changes: Sequence[str]) -> None:
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise NlmError(
            f"{out} holds a different run, which is left as it is:{listed}\n"
            "Undo the change to resume it, or give a new --out."
        )


def _shown(value: Any) -> str:
    return "auto" if value is None else str(value)
