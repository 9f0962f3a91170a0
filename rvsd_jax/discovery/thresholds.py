"""Every number that decides the search for blocks. Other modules use these and their powers.

The studies named here are those of ``python -m experiments.counts``.
"""

ROUNDING = 1e-13
"""The relative error of data computed in double precision: some hundreds of machine epsilons,
which allows for mixing matrices of that condition and still resolves a block of strength 1e-8."""

STORED_DIGITS = range(5, 14)
"""Numbers that all end after this many digits were rounded. Shorter ones, such as 0.125, are
more likely exact, and longer ones are within ``ROUNDING``."""

CHANCE = 1e-3
"""How often chance may pass a test. A split needs odds of 1 / CHANCE against no structure."""

UNEVEN = 1.5
"""How far the size of the noise may differ between pairs of blocks, beyond chance. Mixing of
condition 10 leaves white noise this uneven in the blocks' own coordinates."""

CLEAR = 30.0
"""A ratio that neither chance nor uneven noise comes near: their product is below 5 for all but
the smallest blocks. It parts noise from signal, and 1 / CLEAR is a gain too small to pursue."""

LARGEST_NOISE = 0.3
"""No split stands whose noise is above this share of its block. The best splits of operators with
no structure and orthogonal mixing leave more (study ``nulls``)."""

LIGHT = 0.01
"""Inside blocks that are clear, a further level is listed only up to this noise. Networks and
molecules have weak couplings at every strength above it, and a ``tol`` still reaches those."""

BASIS_COST = -0.5
"""Each entry of a basis that is fitted to m operators costs (log m + BASIS_COST) / 2 of the log
odds: it is fixed to about 1/√m, and the hypothesis of no structure fits half as many entries."""

ROTATION_COST = 1.0
"""The same for an orthogonal basis, which has half the entries but as many eigenvectors to pick
from. It puts the odds for no structure as low as those of the other kinds (study ``nulls``)."""

PASSES = 12
"""Passes of operator scaling, and half the steps of a fit. Both stop sooner when they settle."""

ELEMENTS = 8
"""Random elements tried below each gap. One has close eigenvalues, or none that are real, about
half of the time."""

GAPS = 3
"""The widest gaps of a spectrum that are tried. Under heavy noise the right one may not lead."""

DENSE = 400
"""With up to this many unknowns, factorising the adjoint operator is quicker than iterating."""

STEPS = 400
"""Krylov steps before an iteration counts as unsettled. They resolve a gap of about 0.03."""

MOST_OPERATORS = 32
"""More operators are replaced by this many random combinations while searching. Three already
have the same blocks, and the rest average the noise."""
