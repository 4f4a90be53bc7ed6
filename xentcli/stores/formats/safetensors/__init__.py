"""safetensors files: a JSON header, then each tensor's bytes with no gaps."""
