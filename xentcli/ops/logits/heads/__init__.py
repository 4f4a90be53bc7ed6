"""Logits that are never stored: hidden states times a model's output head."""
