"""What comes with the blocks of square matrices: sparse bases, quantum numbers, the algebra."""
