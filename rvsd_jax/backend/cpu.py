"""Sizes at which one way of computing overtakes another on a CPU.

They were measured on two cores of an AMD EPYC with JAX 0.10, and depend on caches, on LAPACK and
on XLA's cost for each operation. Only the first two change an answer beyond rounding: one selects
an algorithm, and the other a default tolerance.
"""

DENSE_UP_TO = 32
"""Up to this dim U, the whole null space of the adjoint operator is cheap to find by Cholesky."""

QUICK_FIT_UP_TO = 128
"""Up to this dim U, a least-squares fit to eight digits takes a fraction of a second."""

FACTOR_CHUNK_ENTRIES = 2**17
"""The Cholesky factors of one chunk of a batch stay in cache if they hold this many entries."""

FIT_CHUNK_ENTRIES = 2**13
"""The entries in one chunk of least-squares fits, which iterates until its slowest is done."""

SWEEP_CHUNK_ROWS, SWEEP_CHUNK_ENTRIES = 512, 2**18
"""The most trials, and entries of their operators, that a device takes in one step of a sweep."""

ARITHMETIC_BOUND_ENTRIES = 2**13
"""Products with a larger stack are bound by arithmetic, so single precision speeds them up."""

MATRIX_FREE_COST = 70
"""Conjugate gradients beats Cholesky if this times s · m · dim V · (dim U + dim V) < dim U⁵."""

MOST_TILES = 8
SMALLEST_TILE = 12
TILED_WORK_SHARE = 0.6
"""Products by tiles pay for their gathers if they do at most this share of the dense work."""

TRANSPOSE_FROM = 8
"""From this size, XLA's product with a transpose folded in is three times slower than without."""

INLINE_LAPACK_FLOPS = 199_999
"""jaxlib runs a batch of factorisations on the calling thread up to this estimated cost."""

SERIAL_QR_ENTRIES = 8192
"""Beyond this, OpenBLAS wakes its threads for a rank-one update, and they compete with XLA's."""

THREADED_BLAS_FROM = 512
"""Factorisations of this size gain more from BLAS threads than XLA's products lose to them."""

DENSE_EIGENVALUES_UP_TO = 600
"""Above this order, Lanczos on a Cholesky factor finds the least eigenvalue sooner than eigh."""
