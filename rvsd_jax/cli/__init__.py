"""The ``rvsd`` command: arguments, files in and files out."""
