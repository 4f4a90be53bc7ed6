"""How a finished output takes its place in one step."""
