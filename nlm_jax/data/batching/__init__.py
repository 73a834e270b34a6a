"""From tokenised examples to batches: their order, packing and shapes."""
