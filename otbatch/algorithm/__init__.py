"""The mathematics, in plain torch: the reference engine and the torch engine."""
