"""Judging a model's outputs: scores, intervals, calibration and mistakes."""
