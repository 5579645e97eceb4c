"""What `LinearLoss` runs on: the row kernels, fed with the logits of a few rows at a time."""
