"""The recurrent encoder-decoder: without attention, with Bahdanau's, or with Luong's."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from nlm_jax import ops
from nlm_jax.config.architecture import Seq2SeqConfig
from nlm_jax.kernels.random_bits import split_key
from nlm_jax.layers.basic import Dense, random_matrix
from nlm_jax.layers.recurrent import GATES, CellState, Recurrent, Vocabulary
from nlm_jax.layers.shapes import DropoutKey, Hidden, Ids, SourceIds, Vectors, Weights
from nlm_jax.models.protocols import Inputs, SummedLoss
from nlm_jax.ops.linear import matmul, unembed
from nlm_jax.ops.positions import segment_edges

States = Float[Array, "batch source width"]
Visible = Bool[Array, "batch source"]
WITHOUT_PARAMETERS = {
    "cosine": ops.cosine_scores,
    "dot": ops.dot_scores,
    "scaled_dot": ops.scaled_dot_scores,
}


class RecurrentSource(NamedTuple):
    """An encoded source, as the attention of a `Seq2Seq` reads it."""

    states: States
    keys: States
    segments: SourceIds
    positions: SourceIds


class RecurrentState(NamedTuple):
    """All that the decoder of a `Seq2Seq` knows of the target so far."""

    cells: tuple[CellState, ...]  # of each layer
    output: Hidden  # the last one, which Luong's decoder is fed


class Scorer(nnx.Module):
    """An RNN's attention: one of the six score functions, with the parameters that it needs."""

    def __init__(self, config: Seq2SeqConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        width = config.width
        matrix = partial(random_matrix, width, deviation=width**-0.5, rngs=rngs)
        if config.score not in WITHOUT_PARAMETERS:
            self.kernel = matrix(config.max_positions if config.score == "location" else width)
        if config.score == "additive":
            self.key_kernel = matrix(width)
            self.vector = matrix(1)

    def keys(self, states: States) -> States:
        """Do the part of the scoring that is the same for every query."""
        if self.config.score != "additive":
            return states
        return ops.linear(states, self.key_kernel[...], precision=self.config.precision)

    def __call__(
        self, queries: Float[Array, "batch query width"], keys: States, positions: SourceIds
    ) -> Float[Array, "batch query source"]:
        score = self.config.score
        precision = self.config.precision
        if score in WITHOUT_PARAMETERS:
            return WITHOUT_PARAMETERS[score](queries, keys, precision=precision)
        kernel = self.kernel[...]
        if score == "general":
            return ops.general_scores(queries, keys, kernel, precision=precision)
        if score == "location":
            return ops.location_scores(queries, positions, kernel, precision=precision)
        vector = self.vector[...][:, 0]
        return ops.additive_scores(queries, keys, kernel, None, vector, precision=precision)


class RecurrentEncoder(nnx.Module):
    """Recurrent layers that read the source in one direction, or in both."""

    def __init__(self, config: Seq2SeqConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.ways = ("forward", "backward") if config.bidirectional else ("forward",)
        sizes = config.width, config.width // len(self.ways), config.cell
        make = partial(Recurrent, *sizes, precision=config.precision, rngs=rngs)
        names = [(way, layer) for layer in range(config.layers) for way in self.ways]
        self.cells = nnx.Dict({f"{way}{n}": make(backward=way == "backward") for way, n in names})

    def up_to(self, layers: int, x: States, segments: SourceIds, key: DropoutKey = None) -> States:
        """Return each token's state after the first `layers` layers."""
        for layer, subkey in zip(range(layers), split_key(key, self.config.layers), strict=False):
            states = [self.cells[f"{way}{layer}"](x, segments) for way in self.ways]
            x = ops.dropout(jnp.concatenate(states, axis=-1), self.config.dropout, subkey)
        return x


class Seq2Seq(nnx.Module):
    """A recurrent encoder-decoder, with Bahdanau attention, Luong attention or none.

    The decoder starts from the encoder's last state (Sutskever et al. 2014). Without attention,
    that state is all that it sees of the source. The model is called like an `EncoderDecoder`.
    """

    def __init__(self, config: Seq2SeqConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        width = config.width
        attends = config.attention != "none"
        dense = partial(Dense, deviation=width**-0.5, precision=config.precision, rngs=rngs)
        cell = partial(Recurrent, width, width, config.cell, precision=config.precision, rngs=rngs)
        self.embeddings = Vocabulary(config, width, rngs=rngs)  # for both languages
        self.encoder = RecurrentEncoder(config, rngs=rngs)
        self.decoder = nnx.Dict({f"forward{layer}": cell() for layer in range(config.layers)})
        self.bridge = dense(width, config.layers * self._cell(0).parts * width)
        if attends:
            self.scorer = Scorer(config, rngs=rngs)
            self.feed = dense(width, GATES[config.cell] * width, bias=False)
        self.output = dense(2 * width if attends else width, width)

    def __call__(
        self,
        source_ids: SourceIds,
        ids: Ids,
        source_segments: SourceIds | None = None,
        segments: Ids | None = None,
        *,
        key: DropoutKey = None,
    ) -> Float[Array, "batch length vocabulary"]:
        """Return next-token logits, where `ids` is the start token followed by the true target."""
        return self.to_logits(self.vectors(source_ids, ids, source_segments, segments, key=key))

    def vectors(
        self,
        source_ids: SourceIds,
        ids: Ids,
        source_segments: SourceIds | None = None,
        segments: Ids | None = None,
        *,
        key: DropoutKey = None,
    ) -> Vectors:
        """Return the decoder's outputs, from which the logits are computed."""
        run_key, output_key = split_key(key, 2)
        outputs, _ = self._run(source_ids, ids, source_segments, segments, run_key)
        return ops.dropout(outputs, self.config.dropout, output_key)

    def to_logits(self, x: Hidden) -> Float[Array, "*batch vocabulary"]:
        """Return the next-token logits for some of the final hidden states."""
        return unembed(x, self.embeddings.tokens[...], self.config.precision)

    def summed_loss(
        self, inputs: Inputs, targets: Ids, weights: Weights, smoothing: float, key: DropoutKey
    ) -> SummedLoss:
        """Return the weighted sum of the cross-entropies, computed in chunks, and its weight."""
        x = self.vectors(**inputs, key=key)
        return self.embeddings.loss(x, targets, weights, smoothing), weights.sum()

    def hidden_states(
        self, ids: Ids, segments: Ids, types: Ids | None = None, *, layer: int
    ) -> Vectors:
        """Return each source token's vector after `layer` of the encoder's layers."""
        return self.encoder.up_to(layer, self.embeddings(ids), segments)

    def alignments(
        self,
        source_ids: SourceIds,
        ids: Ids,
        source_segments: SourceIds | None = None,
        segments: Ids | None = None,
    ) -> Float[Array, "batch length source"] | None:
        """Return each target position's attention over the source, or `None` without attention."""
        return self._run(source_ids, ids, source_segments, segments, None)[1]

    def start(
        self, ids: SourceIds, segments: SourceIds, room: int
    ) -> tuple[Array, RecurrentState, RecurrentSource]:
        """Encode the sources, and return the arguments of the first `step`.

        `room` is unused, because a recurrent state does not grow as a KV cache does.
        """
        source = self._encode(ids, segments, None)
        first = jnp.full(len(ids), self.config.start_id, jnp.int32)
        return first, self._first_state(self._last_states(source).sum(1)), source

    def step(
        self, tokens: Int[Array, " batch"], state: RecurrentState, source: RecurrentSource
    ) -> tuple[Float[Array, "batch vocabulary"], RecurrentState]:
        """Read one more token of each target, and return next-token logits and the new state."""
        beams = len(tokens) // len(source.states)
        source = RecurrentSource(*(part.repeat(beams, axis=0) for part in source))
        drive = self._cell(0).drive(self.embeddings(tokens))
        _, state = self._advance(drive, source.segments != 0, state, source)
        return self.to_logits(state.output), state

    def _advance(
        self, drive: Hidden, visible: Visible, state: RecurrentState, source: RecurrentSource
    ) -> tuple[Float[Array, "batch source"] | None, RecurrentState]:
        """Return the attention weights at one token, and the state after it."""
        attention = self.config.attention
        weights = None
        context = list[Array]()
        if attention == "bahdanau":  # The previous state is the query, and the cell is fed.
            weights, *context = self._attend(state.cells[-1][0], source, visible)
            drive += self.feed(context[0])
        elif attention == "luong":  # The last output tells the cell where it has looked.
            drive += self.feed(state.output)
        cells = [self._cell(0).step(drive, state.cells[0])]
        for layer in range(1, self.config.layers):
            cell = self._cell(layer)
            cells.append(cell.step(cell.drive(cells[-1][0]), state.cells[layer]))
        if attention == "luong":  # The current state is the query.
            weights, *context = self._attend(cells[-1][0], source, visible)
        output = self.output(jnp.concatenate([cells[-1][0], *context], axis=-1))
        return weights, RecurrentState(tuple(cells), jnp.tanh(output.astype(jnp.float32)))

    def _attend(
        self, h: Hidden, source: RecurrentSource, visible: Visible
    ) -> tuple[Float[Array, "batch source"], Hidden]:
        """Return `alpha = softmax(score(h, s))`, and the context `c = sum_i alpha_i s_i`."""
        scores = self.scorer(h[:, None], source.keys, source.positions)
        weights = ops.attention_weights(scores[:, 0], visible)
        return weights, (weights[..., None] * source.states).sum(1)

    def _run(
        self,
        source_ids: SourceIds,
        ids: Ids,
        source_segments: SourceIds | None,
        segments: Ids | None,
        key: DropoutKey,
    ) -> tuple[Vectors, Float[Array, "batch length source"] | None]:
        segments = jnp.ones_like(ids) if segments is None else segments
        source_key, embedding_key = split_key(key, 2)
        source = self._encode(source_ids, source_segments, source_key)
        visible = ops.segment_mask(segments, source.segments)
        own_last = matmul(visible.astype(jnp.float32), self._last_states(source), "float32")

        def step(inputs: tuple, state: RecurrentState) -> tuple[tuple, RecurrentState]:
            drive, sees = inputs
            weights, state = self._advance(drive, sees, state, source)
            return (state.output, weights), state

        drives = self._cell(0).drive(self.embeddings(ids, key=embedding_key))
        begins, _ = segment_edges(segments)
        return ops.recur(step, (drives, visible), self._first_state(own_last), begins)

    def _encode(
        self, ids: SourceIds, segments: SourceIds | None, key: DropoutKey
    ) -> RecurrentSource:
        segments = jnp.ones_like(ids) if segments is None else segments
        embedding_key, encoder_key = split_key(key, 2)
        x = self.embeddings(ids, key=embedding_key)
        states = self.encoder.up_to(self.config.layers, x, segments, encoder_key)
        keys = states if self.config.attention == "none" else self.scorer.keys(states)
        return RecurrentSource(states, keys, segments, ops.segment_positions(segments))

    def _last_states(self, source: RecurrentSource) -> States:
        """Return each direction's state where it has read a whole text, and zeros elsewhere."""
        begins, ends = segment_edges(source.segments)
        is_forward = jnp.arange(self.config.width) < self.config.width // len(self.encoder.ways)
        is_last = jnp.where(is_forward, ends[..., None], begins[..., None])
        return jnp.where(is_last & (source.segments[..., None] != 0), source.states, 0)

    def _first_state(self, last: Hidden) -> RecurrentState:
        bridged = jnp.tanh(self.bridge(last).astype(jnp.float32))
        layers = jnp.split(bridged, self.config.layers, axis=-1)
        cells = (tuple(jnp.split(joined, self._cell(0).parts, axis=-1)) for joined in layers)
        return RecurrentState(tuple(cells), jnp.zeros_like(last))

    def _cell(self, layer: int) -> Recurrent:
        return self.decoder[f"forward{layer}"]
