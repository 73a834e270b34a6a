"""Running a sequence classifier over many examples."""

from functools import partial

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from nlm_jax.data.packing import EMPTY, cover, fill
from nlm_jax.models import SequenceClassifier
from nlm_jax.parameters import Parameters, join_parameters, split_parameters
from nlm_jax.sharding import by_rows, replicate
from nlm_jax.tokenizers.encoded import Encoded


def outputs_for(
    model: SequenceClassifier, encoded: Encoded, mesh: Mesh
) -> Float[np.ndarray, "examples outputs"]:
    """The head's outputs for each example, in order."""
    graph, parameters = split_parameters(replicate(model, mesh))
    outputs = np.empty((len(encoded), model.head.config.outputs), np.float32)
    for placement, length in cover(encoded.lengths, mesh.size):
        inputs = jax.device_put(fill(encoded, placement, length), by_rows(mesh))
        used = placement != EMPTY
        outputs[placement[used]] = np.asarray(_forward(graph, parameters, inputs))[used]
    return outputs


@partial(jax.jit, static_argnums=0)
def _forward(
    graph: nnx.GraphDef, parameters: Parameters, inputs: dict[str, Array]
) -> Float[Array, "rows slots outputs"]:
    return join_parameters(graph, parameters)(**inputs)
