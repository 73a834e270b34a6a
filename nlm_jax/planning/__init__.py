"""What a run will be: its automatic settings, its memory and its plan."""
