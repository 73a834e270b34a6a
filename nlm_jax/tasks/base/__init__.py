"""What every task builds on: `Task`, its `Job` for a run, and its `Predictor`."""
