"""Every feature from start to exit, on a small and a large input, beside its usual peer."""
