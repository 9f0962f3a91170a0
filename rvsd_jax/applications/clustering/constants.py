"""Every adjustable number of subspace clustering.

``python -m experiments.clustering tuning`` cross-validates the first group, and ``verdicts`` tests
the second. The third only bounds the cost.
"""

WIDTH = 4
"""For each cluster, the mixture sees at least this many axes, and a graph up to its square."""
LINKS = 4
"""The neighbours of a point in the sparse graphs that are cut."""
NEIGHBOURS = 10
"""The neighbours of a point that should be in its own cluster."""
FINALISTS = 15
"""How many starts are polished, times the square root of the number of clusters."""
STEPS = 6
"""The most steps of a polish."""
FREEDOM = 4
"""The degrees of freedom of each cluster's Student's t distribution."""
NEIGHBOUR_WEIGHT = 20.0
"""In a partition's score, the weight of the neighbours that it separates, and of its overlap."""
LIKELIHOOD_WEIGHT = 0.6
"""In that score, the weight of the mean log-likelihood over the root of the dimension."""

CLEAR = 5.0
"""One length stands clear of another at this ratio, and is distinct from it at the square root."""
CORE = 0.75
"""The share that can be relied on, of a cluster's points and of their singular values."""
LEAST_GAIN = 0.3
"""What a split must add to the log-likelihood, for each point that it sets apart."""

SAMPLE = 2000
"""The most points that the starts come from, and that a cluster's model is fitted to."""
MOST_CLUSTERS = 200
MOST_DEGREE = 6
LARGEST_ALGEBRA = 150
"""The largest dim U that is decomposed unless ``dims`` asks for it."""
