"""The command line: it parses commands and shows their progress and results."""
