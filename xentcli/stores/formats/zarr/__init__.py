"""Zarr v2 and v3. Chunks go straight through their codecs, at twice zarr-python's speed."""
