"""What decoding needs of a model."""

from collections.abc import Callable
from typing import Any, Protocol

from jaxtyping import Array, Float, Int

from nlm_jax.config.architecture import NetworkConfig

# The last token of each row and a cache, to logits for the next token and a new cache. In a cache,
# every array but a scalar has the rows as its first axis.
Step = Callable[[Int[Array, " rows"], Any], tuple[Float[Array, "rows vocabulary"], Any]]
# The next token's scores, each row's new tokens and how many those are, to the scores to choose by.
Adjust = Callable[[Array, Int[Array, "rows new"], Int[Array, ""]], Array]


class Generator(Protocol):
    @property
    def config(self) -> NetworkConfig: ...

    def start(
        self,
        ids: Int[Array, "rows length"],
        segments: Int[Array, "rows length"],
        room: int,
    ) -> tuple[Int[Array, " rows"], Any, Any]:
        """The arguments of the first step: tokens, a cache, and a source that never changes."""

    def step(
        self, tokens: Int[Array, " rows"], cache: Any, source: Any
    ) -> tuple[Float[Array, "rows vocabulary"], Any]:
        """The source may have fewer rows. Then so many neighbours, its beams, share each."""
