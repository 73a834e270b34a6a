"""The command that checks a machine."""

import os
from typing import Any

import typer

from nlm_jax import console
from nlm_jax.cli import options, printing
from nlm_jax.errors import TrainingError
from nlm_jax.files import to_json

app = typer.Typer()
ROW = "{result:<7} {check:<23} {case:<48} {error:>8} {limit:>6}"


@app.command(epilog="Example: nlm check --json")
def check(as_json: options.Json = False, debug: options.Debug = False) -> None:
    """Check this machine's kernels, training step, resume and decoding against the plain ones."""
    with printing.short_errors(debug):
        if (platforms := os.environ.get("JAX_PLATFORMS")) and "cpu" not in platforms:
            os.environ["JAX_PLATFORMS"] += ",cpu"  # The references are computed there.
        import jax

        from nlm_jax.api.checks import run_checks
        from nlm_jax.runtime.hardware import present_devices

        devices = present_devices()
        console.say(f"Checking {devices.count} x {devices.kind}, with JAX {jax.__version__}.")
        if devices.platform == "cpu":
            console.say("JAX sees no GPU or TPU, so no fused kernel is checked.")
        if not as_json:
            headings = ("result", "check", "case", "error", "limit")
            printing.show(ROW.format_map({name: name for name in headings}))
        passed = []
        for result in run_checks():
            printing.show(to_json(result) if as_json else _in_words(result))
            passed.append(result["passed"])
        if failed := passed.count(False):
            raise TrainingError(f"{failed} of {len(passed)} checks failed.")
        console.say(f"All {len(passed)} checks passed.")


def _in_words(result: dict[str, Any]) -> str:
    shown = {
        "result": "ok" if result["passed"] else "FAILED",
        "error": "" if result["error"] is None else f"{result['error']:.1e}",
    }
    row = ROW.format_map(result | shown)
    return f"{row}\n        {result['problem']}" if result["problem"] else row
