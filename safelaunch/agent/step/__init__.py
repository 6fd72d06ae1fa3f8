"""One forward and backward pass over a batch: how it is split, weighted, and redone after a failure."""
