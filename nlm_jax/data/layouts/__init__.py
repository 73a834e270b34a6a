"""From tables and texts to each kind of task's examples."""
