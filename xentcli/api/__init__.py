"""The public Python functions. Importing them loads no NumPy, so that the command can start lean."""
