"""From a file to a saved classifier, beside Transformers' Trainer."""
