"""Sparse input, quantum numbers and the algebra of the blocks, against known theory."""

from collections import Counter
from math import comb

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import rvsd_jax as rv
from experiments import lattices
from rvsd_jax.linalg import limits
from tests.truth import conditioned, normal


def assert_block_diagonal(found, matrices, atol=1e-9):
    """One random combination lies on the blocks, and the blocks of a class are equal."""
    weights = np.random.default_rng(0).normal(size=len(matrices))
    element = sum(w * x for w, x in zip(weights, matrices, strict=True))
    element = element.toarray() if scipy.sparse.issparse(element) else element
    basis, labels, classes = (
        found.sparse_basis.toarray(),
        *map(np.asarray, (found.labels, found.classes)),
    )
    rows = np.linalg.inv(basis) if found.kind == "similarity" else basis.T.conj()
    if found.kind == "orthogonal":
        np.testing.assert_allclose(rows @ basis, np.eye(len(basis)), atol=atol)
    seen = rows @ element @ basis
    np.testing.assert_allclose(seen * (labels[:, None] != labels), 0, atol=atol)
    blocks = [seen[np.ix_(labels == j, labels == j)] for j in range(len(classes))]
    for block, first in zip(blocks, np.searchsorted(classes, classes), strict=True):
        scale = (
            np.abs(blocks[first]).max() / np.abs(block).max() if found.kind == "congruence" else 1
        )
        np.testing.assert_allclose(block * scale, blocks[first], atol=atol)


def classes_of(found):
    """The size and the number of copies of each class."""
    copies = np.bincount(found.classes).tolist()
    return sorted((found.sizes[j], k) for j, k in zip(found.representatives, copies, strict=True))


def su2_classes(sites):
    """The symmetric group's representation for each total spin S, with its 2S + 1 copies."""
    sizes = np.diff([0, *(comb(sites, k) for k in range(sites // 2 + 1))]).tolist()
    return sorted((size, sites - 2 * k + 1) for k, size in enumerate(sizes))


@pytest.fixture
def small_machine(monkeypatch):
    """Room for the working copies of a matrix of size 450."""
    monkeypatch.setattr(limits, "memory_limit", lambda: 12 * 8 * 450**2)


@pytest.mark.parametrize("fields", [True, False])
def test_t_jz_chain_falls_into_its_spin_patterns(fields):
    terms = lattices.t_jz_terms(6, fields)
    found = rv.block_diagonalize(terms)
    expected = Counter()
    for k in range(7):
        expected[comb(6, k)] += 2**k
    assert Counter(found.sizes) == expected
    # Without fields, a pattern and its spin flip are equivalent.
    assert set(np.bincount(found.classes)) == ({1} if fields else {1, 2})
    assert_block_diagonal(found, terms)


def test_heisenberg_sectors_are_matched_across_components():
    bonds = lattices.heisenberg_bonds(9)
    found = rv.block_diagonalize(bonds)
    assert classes_of(found) == su2_classes(9) and np.all(found.irreducible)
    assert isinstance(found.basis, jax.Array) and found.sparse_basis.nnz <= comb(18, 9)
    assert_block_diagonal(found, bonds)


@pytest.mark.parametrize("kind", ["orthogonal", "similarity", "congruence"])
@settings(max_examples=3)
@given(seed=st.integers(0, 2**16))
def test_planted_components_with_shared_blocks(seed, kind):
    rng = np.random.default_rng(seed)
    sizes = rng.permutation([1, 2, 3, 3, 4, 5])[:4]
    irreducible = [normal(rng, 4, d, d) for d in sizes]
    contents = [rng.integers(4, size=rng.integers(1, 4)) for _ in range(4)]
    parts = []
    for chosen in contents:
        whole = np.array(
            [scipy.linalg.block_diag(*(irreducible[j][i] for j in chosen)) for i in range(4)]
        )
        mixing = conditioned(rng, whole.shape[1], 1 if kind == "orthogonal" else 3)
        parts.append((mixing.T if kind == "congruence" else np.linalg.inv(mixing)) @ whole @ mixing)
    live = sum(x.shape[1] for x in parts)
    order, dead = rng.permutation(401), scipy.sparse.csr_array((401 - live,) * 2)
    matrices = [
        scipy.sparse.block_diag([*x, dead], "csr")[order][:, order]
        for x in zip(*parts, strict=True)
    ]
    found = rv.block_diagonalize(matrices, kind)
    used = Counter(np.concatenate(contents).tolist())
    assert classes_of(found) == sorted([(1, 401 - live), *((sizes[j], k) for j, k in used.items())])


@pytest.mark.parametrize("disguise", ["units", "float32", "noise"])
def test_sparse_sectors_survive_units_rounding_and_noise(disguise):
    rng, dead = np.random.default_rng(0), scipy.sparse.csr_array((400, 400))
    bonds = [scipy.sparse.block_diag([x, dead], "csr") for x in lattices.heisenberg_bonds(6)]
    matrices = [x * 10.0 ** (8 * i - 23) for i, x in enumerate(bonds)]
    if disguise != "units":
        matrices = [sum(rng.normal() * x for x in bonds) for _ in range(3)]
    for x in matrices if disguise == "noise" else ():
        x.data *= 1 + 1e-6 * rng.normal(size=x.nnz)
    found = rv.block_diagonalize(
        [x.astype("f4" if disguise == "float32" else "f8") for x in matrices]
    )
    assert classes_of(found) == sorted([(1, 400), *su2_classes(6)])


def test_light_noise_inside_components_leaves_two_levels():
    rng, parts = np.random.default_rng(0), []
    for _ in range(2):
        whole = np.array([scipy.linalg.block_diag(*normal(rng, 2, 4, 4)) for _ in range(4)])
        mixing = conditioned(rng, 8, 1)
        parts.append(mixing.T @ whole @ mixing + 1e-6 * normal(rng, 4, 8, 8))
    dead = scipy.sparse.csr_array((400, 400))
    matrices = [scipy.sparse.block_diag([*x, dead]) for x in zip(*parts, strict=True)]
    found = rv.block_diagonalize(matrices)
    assert [x.sizes[400:].tolist() for x in found.levels] == [[8, 8], [4, 4, 4, 4]]
    for level in found.levels:
        assert rv.block_diagonalize(matrices, tol=level.noise).sizes == tuple(level.sizes)


def test_a_network_too_large_for_a_dense_basis(small_machine):
    network = lattices.network_with_motifs(np.random.default_rng(0), 500, 40)
    found = rv.block_diagonalize(network)
    assert found.sizes == (1,) * 60 + (550,) and scipy.sparse.issparse(found.basis)
    assert np.asarray(found.irreducible).tolist() == [True] * 60 + [False]
    # Twins give eigenvalue 0, the triangle −1, and the two paths ±1.
    values = [float(found.transform(network, j)[0, 0]) for j in found.representatives[:-1]]
    copies = np.bincount(found.classes)[:-1]
    assert sorted(zip(np.round(values, 9), copies, strict=True)) == [(-1, 20), (0, 30), (1, 10)]
    whole, rest = found.transform(network), found.transform([network], -1)[0]
    assert abs(whole - found.basis.T @ network @ found.basis).max() < 1e-12
    assert abs(whole[60:, 60:] - rest).max() < 1e-12 and whole[:60, 60:].nnz == 0
    assert_block_diagonal(found, [network])
    with pytest.raises(ValueError, match="550 was not shown to be irreducible"):
        found.algebra(network)


def test_a_component_too_large_is_refused_with_its_size(small_machine):
    with pytest.raises(ValueError, match="a component of size 600 needs"):
        rv.block_diagonalize(lattices.network_with_motifs(np.random.default_rng(0), 600, 0))


@pytest.mark.parametrize("sites", [4, 9])
def test_transform_gives_the_whole_or_blocks_of_sparse_and_dense_matrices(sites):
    bonds = lattices.heisenberg_bonds(sites)[:3]
    other = lattices.total(lattices.spin(1 / 2)[1], sites)  # It does not keep to the blocks.
    found = rv.block_diagonalize(lattices.heisenberg_bonds(sites))
    basis, labels = np.asarray(found.basis), np.asarray(found.labels)
    dense = np.array([x.toarray() for x in (*bonds, other)])
    expected = basis.T @ dense @ basis
    for matrices in ([*bonds, other], dense):
        np.testing.assert_allclose(found.transform(matrices), expected, atol=1e-12)
        blocks = found.transform(matrices, found.representatives[:2])
        for j, block in zip(found.representatives[:2], blocks, strict=True):
            np.testing.assert_allclose(
                block, expected[:, labels == j][..., labels == j], atol=1e-12
            )
    last = jax.jit(lambda result, b: result.transform(b, -1))(found, dense[0])
    np.testing.assert_allclose(last, found.transform(bonds[0], -1), atol=1e-12)
    with pytest.raises(ValueError, match="blocks must be numbers"):
        found.transform(bonds, len(found.sizes))


@pytest.mark.parametrize(("first", "second"), [(0.5, 0.5), (1, 0.5), (1.5, 2), (3, 3)])
def test_two_spins_give_the_clebsch_gordan_coefficients(first, second):
    wigner = pytest.importorskip("sympy.physics.wigner")
    rational = pytest.importorskip("sympy").Rational
    one, two = lattices.spin(first), lattices.spin(second)
    z, up = (
        np.kron(a, np.eye(len(b))) + np.kron(np.eye(len(a)), b)
        for a, b in zip(one, two, strict=True)
    )
    numbers = {"J2": up.T @ up + z @ z + z, "Jz": z}
    found = rv.block_diagonalize([z, up], quantum_numbers=numbers)
    totals = np.arange(abs(first - second), first + second + 1)
    np.testing.assert_allclose(found.block_values["J2"], totals * (totals + 1), atol=1e-10)
    assert np.isnan(found.block_values["Jz"][totals > 0]).all()
    states = [(j, m) for j in totals for m in np.arange(j, -j - 1, -1)]
    np.testing.assert_allclose(found.quantum_numbers["Jz"], [m for _, m in states], atol=1e-10)
    expected = [
        [
            float(wigner.clebsch_gordan(*map(rational, (first, second, j, a, b, m))))
            if a + b == m
            else 0
            for j, m in states
        ]
        for a in np.diag(one[0])
        for b in np.diag(two[0])
    ]
    np.testing.assert_allclose(found.basis, expected, atol=1e-10)


@pytest.mark.parametrize(("sites", "axis"), [(4, "z"), (4, "y"), (9, "z"), (9, "x")])
def test_a_symmetry_names_the_copies_of_each_class(sites, axis):
    bonds, (z, up) = lattices.heisenberg_bonds(sites), lattices.spin(1 / 2)
    along = lattices.total({"z": z, "x": (up + up.T) / 2, "y": (up - up.T) / 2j}[axis], sites)
    found = rv.block_diagonalize(bonds, quantum_numbers={"S": along})
    assert classes_of(found) == su2_classes(sites)
    expected = np.concatenate([(k - 1) / 2 - np.arange(k) for k in np.bincount(found.classes)])
    np.testing.assert_allclose(found.block_values["S"], expected, atol=1e-10)
    basis = np.asarray(found.basis)
    values = np.asarray(found.quantum_numbers["S"])
    np.testing.assert_allclose(along @ basis, basis * values, atol=1e-10)
    assert_block_diagonal(found, bonds)


def test_a_translation_gives_momenta_and_the_same_basis_for_every_key():
    shift = np.roll(np.eye(6), 1, axis=0)
    ring = [shift + shift.T, np.eye(6)[::-1], shift]
    first, second = (
        rv.block_diagonalize(ring, quantum_numbers={"T": shift}, key=jax.random.key(k))
        for k in (1, 2)
    )
    momenta = np.angle(np.asarray(first.quantum_numbers["T"])[2:]) * 3 / np.pi
    np.testing.assert_allclose(momenta, [1, -1, 2, -2], atol=1e-10)
    np.testing.assert_allclose(first.basis, second.basis, atol=1e-10)


@pytest.mark.parametrize(
    ("numbers", "message"),
    [
        ({"a": np.diag([1, 0, 0, 0]), "b": np.ones((4, 4))}, "b does not commute with a"),
        ({"a": np.eye(4, k=1)}, "a does not commute with its adjoint"),
        ({"a": np.diag([0, 1, 0, 0])}, "a couples blocks that are not equivalent"),
        ({"a": np.eye(3)}, "a has size 3"),
        ({"a": np.full((4, 4), np.nan)}, "operator a"),
    ],
)
def test_unfit_quantum_numbers_are_refused(numbers, message):
    with pytest.raises(ValueError, match=message):
        rv.block_diagonalize(lattices.heisenberg_bonds(2), quantum_numbers=numbers)


def over_numbers(rng, units, d):
    """Four d × d matrices whose entries are combinations of the units."""
    return sum(np.kron(normal(rng, 4, d, d), unit) for unit in units)


@pytest.mark.parametrize("noise", [0, 1e-6])
def test_types_commutant_and_algebra(noise):
    rng, turn, flip = np.random.default_rng(0), np.array([[0, -1], [1, 0]]), np.diag([1, -1])
    i, j = np.kron(np.eye(2), turn), np.kron(turn, flip)
    real, quaternion = normal(rng, 4, 2, 2), over_numbers(rng, [np.eye(4), i, j, i @ j], 2)
    complex_ = over_numbers(rng, [np.eye(2), turn], 2)
    blocks = real, real, real, complex_, complex_, quaternion
    mixing = conditioned(rng, 22, 1)
    clean = mixing.T @ [scipy.linalg.block_diag(*x) for x in zip(*blocks, strict=True)] @ mixing
    matrices = clean + noise * normal(rng, *clean.shape)
    algebra = rv.block_diagonalize(matrices).algebra(matrices)
    assert (algebra.dimensions, algebra.multiplicities) == ((2, 4, 8), (3, 2, 1))
    assert algebra.types == ("real", "complex", "quaternion")
    commutant, basis = np.array(list(algebra.commutant())), np.array(list(algebra.basis()))
    assert len(commutant) == algebra.commutant_dimension == 9 + 2 * 4 + 4
    assert len(basis) == algebra.dimension == 4 + 2 * 4 + 4 * 4
    atol = 1e-10 + 100 * noise
    for stack in (commutant, basis):
        np.testing.assert_allclose(
            np.einsum("aij,bij", stack, stack), np.eye(len(stack)), atol=atol
        )
    np.testing.assert_allclose(commutant[:, None] @ clean, clean @ commutant[:, None], atol=atol)
    word = clean[0] @ clean[1].T @ clean[2] / 10
    np.testing.assert_allclose(np.tensordot(np.tensordot(basis, word), basis, 1), word, atol=atol)


def test_the_commutant_of_sparse_matrices_is_sparse():
    bonds = lattices.heisenberg_bonds(9)
    algebra = rv.block_diagonalize(bonds).algebra(bonds)
    assert set(algebra.types) == {"real"} and algebra.commutant_dimension == comb(12, 3)
    assert algebra.dimension == comb(18, 9) // 10  # Temperley–Lieb: a Catalan number.
    element = list(algebra.commutant())[-2]
    assert (
        scipy.sparse.issparse(element)
        and abs(element @ bonds[3] - bonds[3] @ element).max() < 1e-10
    )
