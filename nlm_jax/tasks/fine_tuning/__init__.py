"""What the tasks that put a head on an encoder share."""
