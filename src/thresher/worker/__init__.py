"""Claims batches, calls handlers and settles the results."""
