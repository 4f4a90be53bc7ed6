"""Where tiles of logits come from: a stored tensor, or hidden states times a head."""
