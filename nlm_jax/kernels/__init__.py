"""What only makes the ops fast or small. Each kernel gives what its plain op would give."""
