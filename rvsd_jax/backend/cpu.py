"""Sizes at which one way of computing overtakes another on a CPU.

Most were measured on two cores of an AMD EPYC. They depend on caches, on LAPACK and
on XLA's cost for each operation. Only the first three change an answer beyond rounding: two select
an algorithm, and one a default tolerance.
"""

DENSE_UP_TO = 32
"""Up to this dim U, the whole null space of the adjoint operator is cheap to find by Cholesky."""

NULL_VECTOR_ENTRIES = 2**23
"""Up to this s · dim U², the restarts of a large problem find all s null vectors, in about 1 GB."""

QUICK_FIT_UP_TO = 128
"""Up to this dim U, a least-squares fit to eight digits takes a fraction of a second."""

FACTOR_CHUNK_ENTRIES = 2**17
"""The Cholesky factors of one chunk of a batch stay in cache if they hold this many entries."""

FEWEST_LANES, LANES = 16, 40
"""The problems that a batch takes at once: at least the first number, and the second or a few more
if it has them. LLVM unrolls a shorter loop over the lanes into scalar code."""

LANE_ENTRIES = 2**11
"""Up to this size of a problem's largest array, products are quicker in lanes than one by one."""

ELIMINATION_UP_TO = 16
"""Up to this order, eliminating a whole batch at once beats one call of LAPACK for each matrix."""

UNROLLED_TERMS = 16
"""A longer sum of products runs out of registers."""

SWEEP_CHUNK_ROWS, SWEEP_CHUNK_ENTRIES = 512, 2**18
"""The most trials, and entries of their operators, that a device takes in one step of a sweep."""

BRIEF_SWEEP_ENTRIES = 2**19
"""With fewer entries in all its trials, a sweep would take longer to optimise, or to compile in
lanes, than to run."""

ARITHMETIC_BOUND_ENTRIES = 2**13
"""Products with a larger stack are bound by arithmetic, so single precision speeds them up."""

MATRIX_FREE_COST = 70
"""Conjugate gradients beats Cholesky if this times s · m · dim V · (dim U + dim V) < dim U⁵."""

MOST_TILES = 8
SMALLEST_TILE = 12
TILED_WORK_SHARE = 0.6
"""Products by tiles pay for their gathers if they do at most this share of the dense work."""

TRANSPOSE_FROM = 256
"""From this size, copying a real transpose beats folding it into a product. At 128 the two are
level, and for a complex one the copy is slower."""

SERIAL_QR_ENTRIES = 8192
"""Beyond this, OpenBLAS wakes its threads for a rank-one update, and they compete with XLA's."""

THREADED_BLAS_FROM = 512
"""Factorisations of this size gain more from BLAS threads than XLA's products lose to them."""

HOST_COPY_FROM = 2**20
"""JAX copies a tiny array to the device sooner, and NumPy one of 3 MB. This lies between."""

CACHED_ROW_ENTRIES = 2**16
"""A run of rows with this many entries stays in cache from its centring to its product."""

PERMUTATIONS_UP_TO = 5
"""Up to 120 pairings are one small product, in place of the Hungarian algorithm's loops."""

DENSE_EIGENVALUES_UP_TO = 600
"""Above this order, Lanczos on a Cholesky factor finds the least eigenvalue sooner than eigh."""

DENSE_GRAPH_UP_TO = 200
"""Up to about this many nodes, LAPACK finds a graph's leading eigenvectors sooner than a filter."""
