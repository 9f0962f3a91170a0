"""What the numerical code must not have to know: meshes, settings and limits of the process."""
