"""The lectures' figures."""
