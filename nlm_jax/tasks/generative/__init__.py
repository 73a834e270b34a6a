"""What the tasks that predict each next token share."""
