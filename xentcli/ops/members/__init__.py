"""What update and merge share: they work on the members of checkpoints."""
