"""The boundary with PyTorch: custom operators, autograd Functions and the ``vmap`` rule."""
