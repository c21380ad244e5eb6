"""Batches, negatives, the loss and the loop."""
