"""The one trainer. It knows no model, and `fit` is its public form."""
