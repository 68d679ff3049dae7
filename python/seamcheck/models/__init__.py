"""The model check: each token must get the same answer, however the batch is arranged."""
