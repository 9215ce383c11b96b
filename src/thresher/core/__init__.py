"""What Thresher decides, with no I/O: messages, handlers, batching and the failure policy."""
