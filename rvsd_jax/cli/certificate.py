"""The certificate that ``rvsd decompose --noise`` adds to its report."""

import argparse
from typing import Any

import numpy as np

from rvsd_jax.core.result import Decomposition
from rvsd_jax.theory.certificate import certify

_SPACES = {"domain_error": "--domain-error", "codomain_error": "--codomain-error"}


def check_flags(args: argparse.Namespace) -> None:
    """Refuse wrong levels before any work is done."""
    for name, flag in {"noise": "--noise", **_SPACES}.items():
        value = getattr(args, name)
        if value is not None and args.noise is None:
            raise ValueError(f"{flag} is for the certificate: give --noise too")
        if value is not None and not 0 <= value < 1:
            raise ValueError(f"{flag} must be at least 0 and below 1, not {value}")


def summary(args: argparse.Namespace, operators: Any, result: Decomposition) -> dict[str, Any]:
    """The report's entry for the certificate."""
    errors = {name: getattr(args, name) for name in _SPACES}
    for (name, flag), basis in zip(_SPACES.items(), (result.u_basis, result.v_basis), strict=True):
        if errors[name] is None and basis.shape[0] > basis.shape[1]:
            raise ValueError(
                f"the blocks fill {basis.shape[1]} of {basis.shape[0]} dimensions: --noise needs "
                f"{flag}, a bound on the distance of their span from the true space, or 0"
            )
    if result.num_blocks == 1:
        return {"noise": args.noise, "applies": False, "bound": [np.inf], "max_noise": 0.0}
    found = certify(operators, result, args.noise, **errors)
    return {"noise": args.noise} | {name: x.tolist() for name, x in vars(found).items()}


def show(found: dict[str, Any], residual: float) -> None:
    """Print it below the table of blocks."""
    noise, most = found["noise"], found["max_noise"]
    if not most:
        print("No certificate at any noise: it needs two or more distinct blocks that fit closely.")
        return
    reach = f"noise up to {_rounded(most, np.floor)}"
    if not found["applies"]:
        print(f"No certificate at noise {noise:g}: these blocks allow {reach}.")
        return
    bounds = ", ".join(_rounded(x, np.ceil) for x in found["bound"])
    print(f"Certified at noise {noise:g}: the true blocks are within {bounds} of these, in order.")
    print(f"A certificate would hold for {reach}.")
    if noise / (1 - noise) < residual:
        print(f"The residual {residual:.2g} exceeds --noise: the true noise may well be larger.")


def _rounded(value: float, direction: Any) -> str:
    """Two digits, rounded in the direction that keeps the statement true."""
    unit = 10 ** (np.floor(np.log10(value)) - 1)
    return f"{direction(value / unit) * unit:.1e}"
