"""Any model as a feature extractor: the vectors of any layer, for each token or pooled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from nlm_jax import console
from nlm_jax.config.architecture import Word2VecConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.data.batching.packing import Placement, fill, token_places
from nlm_jax.errors import BadText, NlmError, listing
from nlm_jax.hub import ModelSpec
from nlm_jax.hub.sentence_settings import DenseStep, SentenceSettings, through
from nlm_jax.inference.forward import batches, in_order, results, warm_up
from nlm_jax.models import EncoderDecoder, pool
from nlm_jax.models.protocols import has_shortcut
from nlm_jax.tokenizers.encoded import Encoded
from nlm_jax.tokenizers.training import FIRST_WORD

LONGEST = 1024  # tokens, where the folder states no limit but its positions, which may be millions
LONGEST_FOR_AN_ENCODER = 8192  # where its tokenizer states more than that
AT_ONCE = 32  # vectors that go through the dense layers

Vectors = Float[np.ndarray, "*tokens width"]


def embed(
    spec: ModelSpec, module: Any, mesh: Mesh, texts: Sequence[str], config: RunConfig
) -> tuple[list[Vectors], Encoded]:
    """Return each text's vector, or those of its tokens, and the tokens that were read."""
    layer = _chosen_layer(spec, module, config.embed.layer)
    settings = sentence_settings(spec, config)
    encoded = encode(spec, texts, settings)
    console.warn_of(encoded.truncated.sum(), f"text(s) were cut to {settings.max_length} tokens.")
    if not texts:
        return [], encoded
    vectors = _vectors(module, mesh, encoded, settings, layer)
    if settings.normalize:
        vectors = normalized(vectors)
    vectors = vectors[:, : settings.dimensions]
    if settings.pooling == "none":
        return np.split(vectors, encoded.lengths.cumsum()[:-1]), encoded
    return list(vectors), encoded


def warm_up_embedding(spec: ModelSpec, module: Any, mesh: Mesh, config: RunConfig) -> None:
    """Compile every shape that `embed` can need with these settings."""
    settings = sentence_settings(spec, config)
    forward = _Pooled(_chosen_layer(spec, module, config.embed.layer), settings.pooling)
    warm_up(module, mesh, settings.max_length or 1, fill, forward)
    if settings.dense:
        _through_dense(settings.dense, np.zeros((1, spec.network.width), np.float32))


def unit_vectors(
    spec: ModelSpec, module: Any, mesh: Mesh, encoded: Encoded, settings: SentenceSettings
) -> Float[np.ndarray, "texts width"]:
    """Return each text's vector from the last layer, at length 1, so that products are cosines."""
    vectors = _vectors(module, mesh, encoded, settings, _chosen_layer(spec, module, -1))
    return normalized(vectors[:, : settings.dimensions])


def normalized(vectors: Vectors) -> Vectors:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def sentence_settings(spec: ModelSpec, config: RunConfig) -> SentenceSettings:
    """Return the model's own settings, with what the config changes."""
    asked = config.embed
    usual = spec.sentence_settings
    if usual.unfetched and asked.pooling is None:
        raise NlmError(
            f"The hub cannot be reached, and the cache may lack {spec.name}'s {usual.unfetched}, "
            "which says how its vectors are made.\nRun this once with the network, or set "
            "embed.pooling."
        )
    if usual.unsupported and asked.pooling is None:
        raise NlmError(
            f"{spec.name} makes its vectors with {listing(usual.unsupported)}, which is not "
            "supported.\nFor the Transformer's own vectors, set embed.pooling."
        )
    most = LONGEST_FOR_AN_ENCODER if spec.config.family == "encoder" else LONGEST
    longest = min(most, spec.tokenizer.max_length or LONGEST)
    stated = usual.max_length or spec.details.get("max_length", longest)
    pooling = asked.pooling or usual.pooling
    normalize = usual.normalize and pooling != "none"
    is_its_own = asked.pooling is None and asked.layer == -1
    return usual._replace(
        pooling=pooling,
        dense=usual.dense if is_its_own else (),
        dimensions=usual.dimensions if is_its_own else None,
        pair_prompts=usual.pair_prompts if config.data.prefix is None else None,
        normalize=normalize if asked.normalize is None else asked.normalize,
        max_length=config.data.max_length or min(stated, spec.network.max_positions),
        prompt=spec.prefix(config.data.prefix, usual.prompt),
    )


def encode(spec: ModelSpec, texts: Sequence[str], settings: SentenceSettings) -> Encoded:
    """Tokenise the texts after their prompt, and refuse one that can have no vector."""
    texts = [settings.prompt + text for text in texts]
    texts = [text.lower() for text in texts] if settings.lower_case else texts
    encoded = spec.encode([(text,) for text in texts], settings.max_length or LONGEST)
    if isinstance(spec.network, Word2VecConfig):
        return _known_words(encoded, texts)
    if not encoded.lengths.all():
        empty = int(encoded.lengths.argmin())
        raise BadText(empty, texts[empty], "has no tokens.\nFill it in, or remove it.")
    return encoded


def _known_words(encoded: Encoded, texts: Sequence[str]) -> Encoded:
    """Drop the words that have no vector, so that they have no part in a mean."""
    known = encoded.ids >= FIRST_WORD
    owners = np.arange(len(encoded)).repeat(encoded.lengths)
    lengths = np.bincount(owners[known], minlength=len(encoded)).astype(np.int32)
    if not lengths.all():
        fewest = int(lengths.argmin())
        remedy = "Remove it, or train on text that has its words."
        raise BadText(fewest, texts[fewest], f"has no word with a vector.\n{remedy}")
    unknown = (~known).sum() - len(encoded)  # each text has a start token
    console.warn_of(unknown, "word(s) have no vector, and are left out.")
    return Encoded(encoded.ids[known], encoded.types[known], lengths, encoded.truncated)


def _chosen_layer(spec: ModelSpec, module: Any, layer: int) -> int | None:
    """Count a layer from the embeddings. None stands for the output of a user's own encoder."""
    layers = spec.network.layers
    if layer == -1 and spec.config.family == "encoder":
        # Under a head, an encoder-decoder's output is its decoder's.
        has_states = has_shortcut(module, "hidden_states") or isinstance(module, EncoderDecoder)
        return layers if has_states else None
    if not hasattr(module, "hidden_states"):
        raise NlmError(
            f"{type(module).__name__} does not give the vectors of its layers.\n"
            "Give it a method hidden_states, as Encoder has."
        )
    if not -layers - 1 <= layer <= layers:
        raise NlmError(
            f"embed.layer is {layer}, but {spec.name} has {layers} layers.\n"
            f"Give 0 for the embeddings, 1 to {layers} for a block, or count back from -1."
        )
    return layer % (layers + 1)


def _vectors(
    module: Any, mesh: Mesh, encoded: Encoded, settings: SentenceSettings, layer: int | None
) -> Float[np.ndarray, "count width"]:
    """Return a vector for each text or, with no pooling, for each token of `encoded.ids`."""
    is_pooled = settings.pooling != "none"

    def work() -> Iterator[tuple[Placement, dict]]:
        for placement, length in batches(module, encoded.lengths, mesh):
            places = placement if is_pooled else token_places(encoded, placement, length)
            yield places, fill(encoded, placement, length)

    found = results(module, mesh, _Pooled(layer, settings.pooling), work())
    vectors = in_order(found, len(encoded) if is_pooled else len(encoded.ids))
    return _through_dense(settings.dense, vectors) if settings.dense else vectors


@dataclass(frozen=True)
class _Pooled:
    """A forward pass that, unlike a closure, is equal to its like, and so is compiled once."""

    layer: int | None
    pooling: str

    def __call__(self, module: Any, inputs: dict[str, Array]) -> Float[Array, "rows some width"]:
        tokens = {name: inputs[name] for name in ("ids", "segments", "types")}
        if self.layer is None:
            x = module(**tokens, key=None)
        else:
            x = module.hidden_states(**tokens, layer=self.layer)
        if self.pooling == "none":
            return x
        return pool(x.astype(jnp.float32), inputs["segments"], inputs["starts"], self.pooling)


def _through_dense(dense: Sequence[DenseStep], vectors: Vectors) -> Vectors:
    """Apply the dense layers in parts of one size, so that no number of texts compiles anew."""
    whole = np.pad(vectors, ((0, -len(vectors) % AT_ONCE), (0, 0)))
    parts = [through(dense, part) for part in whole.reshape(-1, AT_ONCE, whole.shape[1])]
    return np.concatenate(parts)[: len(vectors)]
