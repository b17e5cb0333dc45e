"""The prefix tree, placement and eviction. It has no engine, I/O or clock of its own."""
