"""Training, prediction and decoding on one accelerator, beside Transformers on PyTorch."""
