"""Matrix products of hidden states and a head, on the host and on devices."""
