"""Passes over the inputs that some row jobs need before their blocks."""
