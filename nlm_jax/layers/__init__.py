"""Thin Flax NNX modules: they own parameters, and call `nlm_jax.ops`."""

from nlm_jax.layers.attention import Attention
from nlm_jax.layers.basic import Dense, FeedForward, Norm
from nlm_jax.layers.block import Block
from nlm_jax.layers.convolution import Convolution
from nlm_jax.layers.embeddings import Embeddings
from nlm_jax.layers.experts import MixtureOfExperts
from nlm_jax.layers.recurrent import Recurrent
from nlm_jax.layers.stack import Stack
from nlm_jax.parameters import AuxiliaryLoss

__all__ = [
    "Attention",
    "AuxiliaryLoss",
    "Block",
    "Convolution",
    "Dense",
    "Embeddings",
    "FeedForward",
    "MixtureOfExperts",
    "Norm",
    "Recurrent",
    "Stack",
]
