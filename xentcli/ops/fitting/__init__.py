"""The parts of `fit`: its rows, what it learns of them beforehand, its objective and its optimiser."""
