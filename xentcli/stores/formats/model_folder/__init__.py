"""Hugging Face folders: safetensors files of known names, perhaps behind an index, among other files."""
