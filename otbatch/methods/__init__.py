"""Calls that are built on the solver, a file each."""
