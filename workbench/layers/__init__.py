"""Int8 layers, and the float modules that expose a composite layer's linears."""
