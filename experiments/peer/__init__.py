"""Transformers on PyTorch, reading and scoring by itself. Nothing here imports nlm_jax."""
