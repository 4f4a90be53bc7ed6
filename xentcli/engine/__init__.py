"""Plans, executors and the journal. The engine knows blocks, not what they compute."""
