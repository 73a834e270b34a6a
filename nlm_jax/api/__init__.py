"""What the commands do: joining config, data, model, task and trainer."""
