"""Commands, config files and what is shown: no arithmetic, no file formats."""
