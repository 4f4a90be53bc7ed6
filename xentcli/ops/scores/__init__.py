"""What each row is given a score by, with the inputs, statistics and earlier passes that each needs."""
