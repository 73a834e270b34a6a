"""Transformers folders in and out: open a `ModelSpec`, build a module from it, and save one."""

# ruff: noqa: F401
from nlm_jax.hub.building import (
    build,
    build_classifier,
    build_encoder,
    build_generator,
    build_masked_model,
    load_into,
    new_parameters,
)
from nlm_jax.hub.describing import spec_of
from nlm_jax.hub.opening import detached, open_model, pinned
from nlm_jax.hub.saving import save, save_adapter
from nlm_jax.hub.spec import ModelSpec
