"""Which engine does what, in every call but those of the reference, which needs no routing."""
