"""What the decomposition is for: block diagonalisation, clustering, tensors and mixtures."""
