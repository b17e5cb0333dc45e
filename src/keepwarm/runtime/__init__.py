"""The scheduler: admission, batches, sampling, stops and idle work."""
