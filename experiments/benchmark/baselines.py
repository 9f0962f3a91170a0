"""What one would write in SciPy. Both find the null space alone, not the blocks."""

import numpy as np
import scipy.linalg
import scipy.sparse.linalg


def dense_null_space(operators: np.ndarray, count: int) -> np.ndarray:
    """The lowest eigenvectors of AᵀA, formed from Kronecker products."""
    _, dim_v, dim_u = operators.shape
    eye_u, eye_v = (np.eye(n, dtype=operators.dtype) for n in (dim_u, dim_v))
    coupling = np.tensordot(operators, operators.conj(), (0, 0)).transpose(0, 2, 1, 3)
    coupling = coupling.reshape(dim_v**2, dim_u**2)
    on_d = np.kron(np.tensordot(operators.conj(), operators, ((0, 1), (0, 1))), eye_u)
    on_e = np.kron(eye_v, np.tensordot(operators.conj(), operators, ((0, 2), (0, 2))))
    gram = np.block([[on_d, -coupling.T.conj()], [-coupling, on_e]])
    return scipy.linalg.eigh(gram, subset_by_index=[0, count - 1], check_finite=False)[1]


def sparse_null_space(operators: np.ndarray, count: int) -> np.ndarray:
    """The lowest eigenvectors of the matrix-free AᵀA, by ARPACK."""
    m, dim_v, dim_u = operators.shape
    stack = np.ascontiguousarray(operators.transpose(1, 0, 2))
    tall, wide = stack.reshape(-1, dim_u), stack.reshape(dim_v, -1)

    def apply(x: np.ndarray) -> np.ndarray:
        d, e = x[: dim_u**2].reshape(dim_u, dim_u), x[dim_u**2 :].reshape(dim_v, dim_v)
        residual = (tall @ d).reshape(dim_v, -1) - e @ wide
        return np.append(tall.T @ residual.reshape(-1, dim_u), -residual @ wide.T)

    size = dim_u**2 + dim_v**2
    gram = scipy.sparse.linalg.LinearOperator((size, size), apply, dtype=float)
    start = np.random.default_rng(0).normal(size=size)
    return scipy.sparse.linalg.eigsh(gram, count, which="SA", v0=start, ncv=5 * count)[1]
