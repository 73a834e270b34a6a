"""Pages about a user's own model: the run report, the comparison of runs, the attention viewer."""
