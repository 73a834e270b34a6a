"""Train the run of docs/divergence.md with and without its remedy, and draw its layers.

NLM_DATA=... python -m experiments.divergence
"""

from pathlib import Path

import nlm_jax
from experiments.results import record
from nlm_jax.report.layers import layers_figure

EXPERIMENT = Path(__file__).with_suffix(".toml")
PICTURE = Path(__file__).parents[1] / "docs/pictures/divergence.png"

if __name__ == "__main__":
    result = {}
    for name, settings in {"steep": {}, "normed": {"model.qk_norm": True}}.items():
        nlm_jax.train(EXPERIMENT, out=f"runs/{name}", settings=settings)
        run = nlm_jax.RunFolder(Path("runs", name))
        losses = {x["step"]: x["eval_loss"] for x in run.metrics.lines() if "eval_loss" in x}
        result[name] = {"eval_loss": losses, "last_layers": run.layers.lines()[-1]}
        if not settings:
            layers_figure(run.layers.lines(), f"runs/{name}").savefig(PICTURE, dpi=90)
    record("divergence", result)
