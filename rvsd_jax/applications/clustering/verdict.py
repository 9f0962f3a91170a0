"""Whether clusters are distinct. Rough clusters are an answer; only collapsed ones are refused."""

from typing import NamedTuple

import numpy as np

from rvsd_jax.applications.clustering import constants, flats
from rvsd_jax.applications.clustering.subspaces import Subspace


def gain(y: np.ndarray, labels: np.ndarray, coarser: np.ndarray) -> float:
    """What a partition adds to a coarser one's log-likelihood, for each point that it sets apart.

    The coarser one may have light tails, or splitting would gain by mending the heavy ones. Small
    clusters show best on few axes, so these are halved until the gain is clear, or none are left.
    """
    labels, coarser = (np.unique(each, return_inverse=True)[1] for each in (labels, coarser))
    kept = sum(np.bincount(labels[coarser == j]).max() for j in range(coarser.max() + 1))
    best = -np.inf
    while y.size and best <= constants.CLEAR * constants.LEAST_GAIN:
        before = max(flats.fit(y, coarser, tails).log_likelihood for tails in (None, y.size))
        best = max(
            best, (flats.fit(y, labels).log_likelihood - before) * len(y) / max(len(y) - kept, 1)
        )
        y = y[:, : y.shape[1] // 2]
    return best


def is_one_blob(y: np.ndarray, labels: np.ndarray) -> bool:
    """Whether one ellipsoid describes the points about as well as the clusters do."""
    return gain(y, labels, 0 * labels) < constants.LEAST_GAIN


def _excess(host: Subspace, x: np.ndarray) -> np.ndarray:
    """How far beyond the host's noise each point lies, where 1 is as far as chance could put it."""
    outside, freedom = host.values[host.dim :], host.size - host.dim - 1
    codim = x.shape[1] - host.dim
    variance = outside[0] ** 2 / max(freedom, codim)
    # A split of one subspace may follow the noise, which puts its halves a few deviations apart.
    # To that come the error of the host's fit, and the spread of a sum of squares.
    chance = constants.CLEAR * (2 + codim * host.leverages(x) + np.sqrt(codim / len(x)))
    squares = np.sum(host.residuals(x) ** 2, axis=1)
    return (squares - np.sum(outside**2) / freedom) / (chance * variance)


class Hosted(NamedTuple):
    """A cluster whose points lie on other clusters' subspaces, at those subspaces' noise."""

    guest: int
    host: int
    """The subspace that takes most of its points."""
    copy: bool
    """Whether the two are one subspace, which stands clear of its noise."""
    gain: float
    """What the likelihood would lose without the guest, for each point that is set apart."""


def _can_host(subspace: Subspace) -> bool:
    return subspace.contrast**2 > constants.CLEAR


def hosted(x: np.ndarray, y: np.ndarray, labels: np.ndarray, found: list[Subspace]) -> list[Hosted]:
    """For points ``x`` whose projection ``y`` the mixture sees.

    Each half of a split subspace is fainter than the whole, so two faint clusters can be hosts too.
    """
    hosts, guests = [j for j, each in enumerate(found) if _can_host(each)], []
    if len(found) - len(hosts) == 2:
        hosts = [j for j, each in enumerate(found) if each.contrast]
    for j, own in enumerate(found):
        if not (others := [i for i in hosts if i != j]):
            continue
        excesses = np.array([_excess(found[i], x[labels == j]) for i in others])
        if excesses.min(axis=0).mean() < 1:
            merged = labels.copy()
            merged[labels == j] = np.array(others)[excesses.argmin(axis=0)]
            i = int(np.bincount(merged[labels == j]).argmax())
            copy = found[i].contrast > constants.CLEAR and found[i].dim == own.dim
            guests.append(Hosted(j, i, copy, gain(y, labels, merged)))
    return guests


def within_one_span(found: list[Subspace], guests: list[Hosted], rank: int) -> set[int]:
    """The clusters that share a subspace but plainly differ, so that their own gaps lie further in.

    Constant or redundant columns do that, to all the points, which have this ``rank``, or to a few
    clusters. An uneven spread on one subspace also gains a little by a split; that is not enough.
    """
    shared = {j for j, each in enumerate(found) if each.dim >= rank}
    shared = shared if len(shared) > 1 else set()
    for each in guests:
        if each.copy and each.gain > constants.CLEAR * constants.LEAST_GAIN:
            shared |= {each.guest, each.host}
    return {j for j in shared if found[j].dim > 1}


def has_spare_cluster(found: list[Subspace], guests: list[Hosted]) -> bool:
    """Whether a cluster repeats another's subspace, adds nothing to it, or has none of its own.

    A thinner subspace within a host is no copy. Where some clusters are no subspaces at all, only
    a copy is spare: a small or weak cluster is then one more rough part, with its uncertainty.
    """
    spare = {j for j, each in enumerate(found) if not each.determined}
    for each in guests:  # Beside a faint host, the likelihood itself must prefer to do without.
        if each.gain < constants.LEAST_GAIN * (found[each.host].contrast > constants.CLEAR):
            spare.add(each.guest)
    involved = spare | {each.host for each in guests if each.guest in spare}
    flat = all(_can_host(each) for j, each in enumerate(found) if j not in involved)
    return (flat and bool(spare)) or any(each.copy for each in guests)
