"""Greedy decoding, sampling and beam search, over one step function. It knows no model."""
