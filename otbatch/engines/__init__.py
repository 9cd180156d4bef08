"""Engines find potentials and solve the adjoint system. ``dispatch`` chooses among them."""
