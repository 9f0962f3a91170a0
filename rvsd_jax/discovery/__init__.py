"""Finding the number of blocks, their sizes and their classes from the data alone.

Every shape here depends on the data, so this package runs on the host in NumPy and SciPy, in
double precision, with nothing to compile.
"""
