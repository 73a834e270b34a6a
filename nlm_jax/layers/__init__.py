"""Thin Flax NNX modules: they own parameters, and call `nlm_jax.ops`."""

from nlm_jax.kernels.masks import MaskSpec
from nlm_jax.layers.attention import Attention, KeysValues
from nlm_jax.layers.basic import Dense, FeedForward, MixtureOfExperts, Norm
from nlm_jax.layers.block import Block, Past, Source
from nlm_jax.layers.cache import KVCache, LayerCache, Sources
from nlm_jax.layers.embeddings import Embeddings
from nlm_jax.layers.hooks import Edit, Hook, Hooks
from nlm_jax.layers.positions import Distances, Positions
from nlm_jax.layers.recurrent import Convolution, Recurrent
from nlm_jax.layers.stack import Stack
from nlm_jax.parameters import AuxiliaryLoss

__all__ = [
    "Attention",
    "AuxiliaryLoss",
    "Block",
    "Convolution",
    "Dense",
    "Distances",
    "Edit",
    "Embeddings",
    "FeedForward",
    "Hook",
    "Hooks",
    "KVCache",
    "KeysValues",
    "LayerCache",
    "MaskSpec",
    "MixtureOfExperts",
    "Norm",
    "Past",
    "Positions",
    "Recurrent",
    "Source",
    "Sources",
    "Stack",
]
