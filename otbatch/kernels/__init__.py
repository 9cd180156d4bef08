"""Tuned engines: the same algorithm, faster. ``base`` is their contract."""
