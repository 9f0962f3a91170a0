"""Joint diagonalisation beside qndiag and pyRiemann, and source separation beside JADE and SOBI."""

from functools import partial
from pathlib import Path

import jax
import numpy as np
import qndiag
from pyriemann.geometry.ajd import ajd_pham, uwedge

import rvsd_jax as rv
from experiments import signals
from experiments.benchmark.timing import compare, comparison_header, header, row

SIZES = 3, 2, 1, 1, 1


def diagonalizer(covariances: jax.Array) -> jax.Array:
    return rv.block_diagonalize(covariances, "congruence", sizes=(1,) * covariances.shape[1]).basis


def eeg(covariances: np.ndarray) -> None:
    """A batch holds 100 bootstrap samples of the matrices."""
    name = f"EEG, {covariances.shape[1]} channels"
    criterion = partial(signals.pham_criterion, covariances)
    compare(name, diagonalizer, covariances, "qndiag", lambda c: qndiag.qndiag(c)[0].T, criterion)
    draws = np.random.default_rng(0).integers(len(covariances), size=(100, len(covariances)))
    compare(
        f"{name}, batch of 100",
        jax.jit(jax.vmap(diagonalizer)),
        covariances[draws],
        "qndiag",
        lambda batch: [qndiag.qndiag(c)[0].T for c in batch],
        lambda bases: np.mean(
            list(map(signals.pham_criterion, covariances[draws], bases, strict=True))
        ),
    )


def speech(voices: np.ndarray) -> None:
    header("Six voices, 20 segments", "method", "Amari index")
    mixing = np.random.default_rng(0).normal(size=(6, 6))
    x = (voices - voices.mean(axis=0)) / voices.std(axis=0) @ mixing.T
    covariances = np.array([part.T @ part / len(part) for part in np.split(x, 20)])
    for name, unmixing in (
        ("block_diagonalize", diagonalizer(covariances).T),
        ("qndiag", qndiag.qndiag(covariances)[0]),
        ("ajd_pham", ajd_pham(covariances, n_iter_max=200)[0]),
        ("uwedge", uwedge(covariances)[0]),
    ):
        row(name, signals.amari_index(np.asarray(unmixing) @ mixing))


def multidimensional(statistic: str, trials: int = 20, samples: int = 10_000) -> None:
    rng, errors, proposed = np.random.default_rng(0), [], 0
    for _ in range(trials):
        draw = signals.heavy_tailed if statistic == "cumulants" else signals.filtered
        true, mixing = draw(rng, SIZES, samples), rng.normal(size=(8, 8))
        x = (true - true.mean(axis=0)) @ mixing.T
        if statistic == "cumulants":
            whitener = signals.whitener(x)
            slices = signals.cumulant_slices(x @ whitener.T)
            given = np.asarray(rv.block_diagonalize(slices, sizes=SIZES).basis).T @ whitener
        else:
            given = rv.block_diagonalize(signals.lagged_covariances(x), "congruence", sizes=SIZES)
            given = np.asarray(given.basis).T
        found = np.asarray(rv.separate_sources(x, SIZES, statistic=statistic).unmixing)
        peer = signals.jade_or_sobi(x, statistic)
        errors.append(
            [signals.interference(w @ mixing, true, SIZES, w is peer) for w in (found, given, peer)]
        )
        proposed += rv.separate_sources(x, statistic=statistic).sizes == SIZES
    medians, worst = np.median(errors, axis=0), np.max(errors, axis=0)
    cells = (f"{a:.3f} ({b:.2f})" for a, b in zip(medians, worst, strict=True))
    row(statistic, *cells, f"{proposed} of {trials}")


def main(data: Path | None) -> None:
    header(
        f"Sources of sizes {SIZES}: median (worst) interference",
        "statistic",
        "separate_sources",
        "block_diagonalize",
        "JADE or SOBI, best grouping",
        "sizes proposed",
    )
    for statistic in ("cumulants", "lags"):
        multidimensional(statistic)
    if data:
        speech(np.load(data / "signals" / "speech6.npz")["sources"].T)
        comparison_header("The error is Pham's criterion")
        covariances = np.load(data / "signals" / "eeg_cov.npz")["covariances"]
        for step in (4, 1):
            eeg(covariances[:, ::step, ::step])
