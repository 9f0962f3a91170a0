"""What ``cluster_subspaces`` says when the count is right, too high, missing or meaningless."""

import numpy as np

import rvsd_jax as rv
from experiments.clustering.tasks import union
from experiments.problems import percent_misclassified

KINDS = {
    "planes in R⁸": ((2, 2, 2), 8, 40),
    "mixed in R²⁰": ((1, 3, 5), 20, 40),
    "planes in R⁴": ((2, 2, 2, 2), 4, 40),
    "affine in R⁶": ((1, 2), 6, 50),
    "one space in R⁷": ((3,), 7, 80),
}


def on_subspaces(name: str, noise: float, seed: int) -> list[bool]:
    """Whether the right count is accepted, one more is refused, and none is right or wrong."""
    dims, n, each = KINDS[name]
    x, labels = union(seed, dims, n, each, noise, offset=float(name.startswith("affine")))
    given, extra, free = (
        rv.cluster_subspaces(x, count, check=False) for count in (len(dims), len(dims) + 1, None)
    )
    right = len(free.dims) == len(dims) and percent_misclassified(free.labels, labels) < 10
    return [bool(x) for x in (given.ok, ~extra.ok, free.ok and right, free.ok and not right)]


def blobs(seed: int) -> list[bool]:
    """Whether Gaussian, uniform and heavy-tailed clouds with no clusters are refused."""
    rng, refused = np.random.default_rng(seed), []
    for size, n, count in ((60, 2, 2), (200, 3, 4), (150, 10, 2), (100, 40, 3)):
        tails = np.sqrt(rng.chisquare(5, (size, 1)))
        normal = rng.normal(size=(2, size, n))
        for x in (normal[0], rng.uniform(size=(size, n)), normal[1] / tails):
            refused.append(
                not rv.cluster_subspaces(x @ rng.normal(size=(n, n)), count, check=False).ok
            )
    return refused


def main(trials: int, first: int = 0) -> None:
    seeds = range(first, first + trials)
    print(
        "| subspaces | noise | right count ok | one more refused | no count right | ok but wrong |"
    )
    print("|---" * 6 + "|")
    for name in KINDS:
        for noise in (0.0, 0.03, 0.15):
            totals = np.sum([on_subspaces(name, noise, seed) for seed in seeds], axis=0)
            print("|", " | ".join(map(str, [name, noise, *totals])), "|", flush=True)
    refused = np.array([blobs(seed) for seed in seeds])
    print(f"\nOf {refused.size} clouds with no clusters, {refused.sum()} are refused.")
