"""Zip archives, and the two formats that are stored in them."""
