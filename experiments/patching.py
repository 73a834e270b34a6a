"""Where does GPT-2 carry a name? Activation patching on indirect objects (Wang et al. 2022).

python -m experiments.patching

"When Mary and John went to the store, John gave a drink to" goes on with " Mary". If the second
"John" is changed to "Mary", it goes on with " John". Each activation of the first run is put into
the second in turn, to see how much of the difference between the two names' logits it brings back.
"""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import nlm_jax
from experiments.results import record
from nlm_jax.report.style import SHADES

MODEL = "openai-community/gpt2"
TEMPLATE = "When {} and {} went to the store, {} gave a drink to"
NAMES = [("Mary", "John"), ("Tom", "James"), ("Anna", "Paul"), ("Martin", "Amy")]
PICTURE = Path(__file__).parents[1] / "docs/pictures/patching.png"


def measure() -> dict[str, Any]:
    model = nlm_jax.load(MODEL)
    config, encode = model.module.config, model.tokenizer.encode
    # Each name comes first in as many prompts as it comes second.
    cases = [(pair, *both) for pair in NAMES for both in (pair, pair[::-1])]
    clean = np.array([encode(TEMPLATE.format(*pair, giver)) for pair, _, giver in cases])
    corrupt = np.array([encode(TEMPLATE.format(*pair, taker)) for pair, taker, _ in cases])
    names = np.array([encode(f" {taker} {giver}") for _, taker, giver in cases])

    def difference(module: Any, ids: np.ndarray) -> jax.Array:
        logits = module.logits(module.vectors(ids)[:, -1], module.embeddings)
        right, wrong = jnp.take_along_axis(logits, names, 1).T
        return (right - wrong).mean()

    _, found = nlm_jax.capture(model.module, "residual_in", "heads")(clean)
    best, worst = (float(difference(model.module, ids)) for ids in (clean, corrupt))

    @jax.jit(static_argnums=1)
    def restored(module: Any, site: str, value: jax.Array, where: dict[str, int]) -> jax.Array:
        patched = nlm_jax.edit(module, site, value, **where)
        return (difference(patched, corrupt) - worst) / (best - worst)

    def grid(site: str, axis: str, size: int) -> list[list[float]]:
        places = ([{"layer": n, axis: i} for i in range(size)] for n in range(config.layers))
        return [
            [float(restored(model.module, site, found[site], p)) for p in row] for row in places
        ]

    return {
        "model": MODEL,
        "prompts": len(cases),
        "logit_difference": {"clean": best, "corrupt": worst},
        "tokens": [model.tokenizer.decode([index]).strip() for index in clean[0]],
        "residual": grid("residual_in", "position", clean.shape[1]),
        "heads": grid("heads", "head", config.heads),
    }


def draw(result: dict[str, Any]) -> None:
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    stream, heads = figure.subplots(1, 2, width_ratios=(1.3, 1))
    panels = (
        (stream, "residual", "The residual stream, before each layer"),
        (heads, "heads", "Each head's output"),
    )
    for axes, name, title in panels:
        most = np.abs(result[name]).max()
        image = axes.imshow(
            result[name], cmap=SHADES, vmin=-most, vmax=most, aspect="auto", origin="lower"
        )
        figure.colorbar(image, label="share of the logit difference restored")
        axes.set(title=title, ylabel="layer", yticks=range(len(result[name])))
    stream.set_xticks(
        range(len(result["tokens"])),
        result["tokens"],
        rotation=60,
        ha="right",
        rotation_mode="anchor",
    )
    heads.set(xlabel="head", xticks=range(len(result["heads"][0])))
    figure.savefig(PICTURE, dpi=90)


if __name__ == "__main__":
    record("patching", result := measure())
    draw(result)
