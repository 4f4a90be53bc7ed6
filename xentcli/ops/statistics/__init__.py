"""Figures over many rows, each computed band by band and merged."""
