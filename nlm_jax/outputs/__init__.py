"""Results on their way into a user's files."""
