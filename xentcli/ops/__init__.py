"""The operations: their options, shape rules, blocks and summaries."""
