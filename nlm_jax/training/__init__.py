"""The one trainer, which knows no model.

Its public names are in `fit`, `run`, `run_folder` and `interface`, and `nlm_jax` exports them.
"""
