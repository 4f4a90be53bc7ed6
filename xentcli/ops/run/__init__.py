"""`xent run`: the steps of a config file, in order."""
