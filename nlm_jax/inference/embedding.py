"""Any model at work as a feature extractor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from nlm_jax import console
from nlm_jax.config.networks import Word2VecConfig
from nlm_jax.config.run import RunConfig
from nlm_jax.errors import BadText, NlmError, listing
from nlm_jax.hub import ModelSpec
from nlm_jax.hub.sentence_settings import SentenceSettings
from nlm_jax.inference.vectors import normalized, vectors_for
from nlm_jax.tokenizers.encoded import Encoded
from nlm_jax.tokenizers.words import FIRST_WORD

LONGEST = 1024  # tokens, where the folder states no limit but its positions, which may be millions
LONGEST_FOR_AN_ENCODER = 8192  # where its tokenizer states more than that


def embed(
    folder: ModelSpec, module: Any, mesh: Mesh, texts: Sequence[str], config: RunConfig
) -> tuple[list[Float[np.ndarray, "*tokens width"]], Encoded]:
    """Each text's vector, or those of its tokens, and the tokens that were read."""
    layer, layers = config.embed.layer, folder.config.network.layers
    if not -layers - 1 <= layer <= layers:
        raise NlmError(
            f"embed.layer is {layer}, but {folder.name} has {layers} layers.\n"
            f"Give 0 for the embeddings, 1 to {layers} for a block, or count back from -1."
        )
    settings = sentence_settings(folder, config)
    encoded = encode(folder, texts, settings)
    console.warn_of(encoded.truncated.sum(), f"text(s) were cut to {settings.max_length} tokens.")
    if not texts:
        return [], encoded
    vectors = vectors_for(
        module, encoded, layer % (layers + 1), settings.pooling, mesh, settings.dense
    )
    vectors = list(map(normalized, vectors)) if settings.normalize else vectors
    return [vector[..., : settings.dimensions] for vector in vectors], encoded


def sentence_settings(model: ModelSpec, config: RunConfig) -> SentenceSettings:
    """The model's own, with what the config changes."""
    asked, usual = config.embed, model.sentence_settings
    if usual.unfetched and asked.pooling is None:
        raise NlmError(
            f"The hub cannot be reached, and the cache may lack {model.name}'s {usual.unfetched}, "
            "which says how its vectors are made.\nRun this once with the network, or set "
            "embed.pooling."
        )
    if usual.unsupported and asked.pooling is None:
        raise NlmError(
            f"{model.name} makes its vectors with {listing(usual.unsupported)}, which is not "
            "supported.\nFor the Transformer's own vectors, set embed.pooling."
        )
    most = LONGEST_FOR_AN_ENCODER if model.config.family == "encoder" else LONGEST
    longest = min(most, model.tokenizer.max_length or LONGEST)
    stated = usual.max_length or model.details.get("max_length", longest)
    pooling = asked.pooling or usual.pooling
    normalize = usual.normalize and pooling != "none"
    is_its_own = asked.pooling is None and asked.layer == -1
    return usual._replace(
        pooling=pooling,
        dense=usual.dense if is_its_own else (),
        dimensions=usual.dimensions if is_its_own else None,
        pair_prompts=usual.pair_prompts if config.data.prefix is None else None,
        normalize=normalize if asked.normalize is None else asked.normalize,
        max_length=config.data.max_length or min(stated, model.config.network.max_positions),
        prompt=model.prefix(config.data.prefix, usual.prompt),
    )


def encode(model: ModelSpec, texts: Sequence[str], settings: SentenceSettings) -> Encoded:
    texts = [settings.prompt + text for text in texts]
    texts = [text.lower() for text in texts] if settings.lower_case else texts
    encoded = model.encode([(text,) for text in texts], settings.max_length or LONGEST)
    if isinstance(model.config.network, Word2VecConfig):
        return _known_words(encoded, texts)
    if not encoded.lengths.all():
        empty = int(encoded.lengths.argmin())
        raise BadText(empty, texts[empty], "has no tokens.\nFill it in, or remove it.")
    return encoded


def _known_words(encoded: Encoded, texts: Sequence[str]) -> Encoded:
    """The others have no vector, and so no part in a mean."""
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
