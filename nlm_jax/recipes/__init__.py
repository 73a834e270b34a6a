"""How a task's data becomes a trained module.

`plain` calls `fit` once. `adaptive` fine-tunes an encoder under a head, with a probe, folds and a
calibration around it.
"""
