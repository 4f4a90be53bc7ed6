"""Tensor formats behind one protocol, and how outputs are staged and published."""
