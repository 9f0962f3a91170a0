"""Joint block diagonalisation with known sizes, and the separation of sources by it."""
