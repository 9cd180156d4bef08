"""Other libraries' conventions, and nothing else."""
