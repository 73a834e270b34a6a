"""Speed and memory beside Transformers on PyTorch. Each side of a row is a process of its own."""
