"""A power law with a floor, L(x) = E + A x^-alpha (Henighan et al. 2020), through runs' losses."""

from typing import Any, NamedTuple, Self

import numpy as np
import scipy.optimize
from jaxtyping import Float

from nlm_jax.errors import NlmError

Points = Float[np.ndarray, " sizes"]
EXPONENTS = np.geomspace(0.005, 2, 4000)
FEWEST = 4  # sizes, since three numbers go through any three points


class ScalingLaw(NamedTuple):
    floor: float  # E
    coefficient: float  # A
    exponent: float  # alpha

    def __call__(self, x: Any) -> Any:
        return self.floor + self.coefficient * np.asarray(x, float) ** -self.exponent

    @classmethod
    def through(cls, x: Points, loss: Points) -> Self:
        """Fit by least squares of the relative errors, which is linear for each exponent."""

        def solved(exponent: float) -> tuple[Points, float]:
            terms = np.stack([np.ones(len(x)), (x / x[0]) ** -exponent], axis=1)
            return scipy.optimize.nnls(terms / loss[:, None], np.ones(len(x)))

        exponent = float(min(EXPONENTS, key=lambda exponent: solved(exponent)[1]))
        floor, scale = solved(exponent)[0].tolist()
        return cls(floor, scale * float(x[0]) ** exponent, exponent)


def fitted(losses: dict[float, float], against: str) -> dict[str, Any]:
    """Fit a law to all the sizes, and predict the largest from a law of the others."""
    if len(losses) < FEWEST:
        raise NlmError(
            f"The finished runs have a held-out loss for {len(losses)} different numbers of "
            f"{against}.\nA scaling law needs at least {FEWEST}."
        )
    x, loss = np.array(sorted(losses.items()), float).T
    if not (law := ScalingLaw.through(x, loss)).coefficient:
        raise NlmError(f"The loss does not fall with the {against}, so it has no scaling law.")
    smaller = ScalingLaw.through(x[:-1], loss[:-1])
    return law._asdict() | {
        "against": against,
        "sizes": x.tolist(),
        "losses": loss.tolist(),
        "without_largest": smaller._asdict() | {"predicted": float(smaller(x[-1]))},
    }


def in_words(fit: dict[str, Any]) -> str:
    predicted, measured = fit["without_largest"]["predicted"], fit["losses"][-1]
    return (
        "loss = {floor:.4g} + {coefficient:.4g} * {against}^-{exponent:.3g}. ".format_map(fit)
        + f"Fitted without the largest, it predicts {predicted:.4g} there. "
        + f"That run has {measured:.4g}, so the error is {predicted / measured - 1:+.1%}."
    )
