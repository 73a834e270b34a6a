"""Transformers folders in and out."""
