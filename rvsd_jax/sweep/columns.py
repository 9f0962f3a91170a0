"""The names of the built-in columns and parameters, as figures print them and in format 1."""

from collections.abc import Mapping
from typing import Any

LABELS = {
    "kappa": "κ",
    "smoothing": "smoothing ρ",
    "cramer_rao": "Cramér–Rao error",
    "max_noise": "largest certified noise",
    "operator": "‖A − Ã‖",
    "operator_bound": "bound",
    "null_space": "distance between the algebras",
    "null_space_bound": "bound",
    "projectors": "error of the worst projector",
    "projectors_bound": "bound",
    "sigma": "σ₋₍ₛ₊₁₎(A) / ‖B‖",
    "eigenvalue_gap": "δ",
    "gap": "whitened gap",
    "basis_kappa": "κ(M)",
    "first_order": "first-order worst case",
}

# Format 1 gave these quantities the names of others.
_FORMAT_1 = {
    "unwhitened_gap": "gap",
    "tensor_residual": "residual",
    "parameter_error": "error",
    "cur_error": "error",
    "cur_bound": "bound",
}


def in_format_1(values: Mapping[str, Any]) -> dict[str, Any]:
    """Built-in columns under the names that a config of format 1 knows them by."""
    return {_FORMAT_1.get(name, name): value for name, value in values.items()}
