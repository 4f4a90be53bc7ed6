"""What rows are scored against, with the inputs, statistics and earlier passes that scoring needs."""
