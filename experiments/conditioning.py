"""Two studies with optax, each beside a random search with as many evaluations.

The first finds the worst perturbation of a given size. The second tunes the blocks, with the
subspaces held fixed, so that the decomposition is better conditioned.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

import rvsd_jax as rv

Loss = Callable[[jax.Array, rv.Instance], jax.Array]


def attack(truth: rv.Instance, noise: float, steps: int) -> tuple[float, float]:
    clean, count = truth.clean, truth.num_blocks
    found = rv.worst_perturbation(clean, count, noise=noise, method="published", steps=steps // 2)

    def moved(key: jax.Array) -> jax.Array:
        change = jax.random.normal(key, clean.shape)
        change *= noise * jnp.linalg.norm(clean) / jnp.linalg.norm(change)
        out = rv.decompose(clean + change, count, method="published", check=False)
        return jnp.sqrt(rv.match_blocks(out, truth).squared.sum())

    random = jax.jit(jax.vmap(moved))(jax.random.split(jax.random.key(1), steps)).max()
    print(f"distance at noise {noise}: {found.distance:.3f} by ascent, {random:.3f} at random")
    return float(found.distance), float(random)


@partial(jax.jit, static_argnums=0)
def _evaluate(loss: Loss, truth: rv.Instance, blocks: jax.Array) -> Any:
    """The log of the loss and the operators that have these blocks, and the log's gradient."""

    def log_loss(blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
        blocks = jnp.where(truth.v_labels[:, None] == truth.u_labels, blocks, 0)
        operators = truth.v_basis @ blocks @ jnp.linalg.inv(truth.u_basis)
        return jnp.log(loss(operators, truth)), operators

    return jax.value_and_grad(log_loss, has_aux=True)(blocks)


def tune_blocks(loss: Loss, truth: rv.Instance, steps: int) -> list[tuple[float, jax.Array]]:
    """A positive loss and its operators: at the start, after Adam, and after a random search."""
    start = jnp.linalg.solve(truth.v_basis, truth.clean @ truth.u_basis)
    start /= jnp.std(start)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.2, steps))
    blocks, state, before = start, optimizer.init(start), _evaluate(loss, truth, start)[0]
    best, searched = start, before
    for key in jax.random.split(jax.random.key(2), steps):
        tuned, gradient = _evaluate(loss, truth, blocks)
        update, state = optimizer.update(gradient, state)
        blocks = optax.apply_updates(blocks, update)
        trial = best + 0.2 * jax.random.normal(key, start.shape)
        if (tried := _evaluate(loss, truth, trial)[0])[0] < searched[0]:
            best, searched = trial, tried
    return [(float(jnp.exp(value)), operators) for value, operators in (before, tuned, searched)]


def _condition_number(operators: jax.Array, truth: rv.Instance) -> jax.Array:
    return rv.sensitivity(operators, dims=truth.dims, method="published").relative


def tune(truth: rv.Instance, steps: int) -> tuple[float, float]:
    before, tuned, searched = (x for x, _ in tune_blocks(_condition_number, truth, steps))
    print(f"condition number {before:.1f}: {tuned:.1f} by Adam, {searched:.1f} by random search")
    return tuned, searched


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    instance = rv.planted(jax.random.key(0), (3, 3, 3), kappa=10)
    attack(instance, 3e-3, 100)
    tune(instance, 100)
