"""Which engine does what. Nothing outside this folder decides that."""
