"""From examples and data sets to batches, in order."""
