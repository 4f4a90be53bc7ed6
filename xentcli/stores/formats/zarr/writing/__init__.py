"""Zarr outputs: their metadata, their chunks, and what they change in the groups above them."""
