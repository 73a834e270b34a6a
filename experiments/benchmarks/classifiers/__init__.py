"""Default fine-tuning on small files, beside two linear baselines and SetFit."""
