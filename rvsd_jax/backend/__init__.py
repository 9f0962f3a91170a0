"""What the numerical code must not have to know: the processor, meshes, and process limits."""
