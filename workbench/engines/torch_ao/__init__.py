"""The only package that uses torch.ao, which is deprecated. The workbench works without it."""
