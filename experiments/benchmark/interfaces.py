"""Every case through a plain call, jit, vmap, grad and the command line, beside its peer."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from experiments.benchmark.cases import Case, cases
from experiments.benchmark.commands import timed
from experiments.benchmark.timing import (
    Compiled,
    best_threads,
    compiled,
    header,
    row,
    run_python,
    seconds,
    show,
)

_BUDGET = 0.4


def _gradient(case: Case, x: jax.Array) -> tuple[Compiled, float]:
    """The gradient of a loss, and its relative distance from a central difference."""
    loss = jax.value_and_grad(lambda x: jnp.sum(jnp.sin(3 * case.smooth(x))))
    found = compiled(loss, x)
    gradient = found.call(x)[1]
    direction = gradient / jnp.linalg.norm(gradient) * jnp.std(x) * 1e-4
    change = (found.call(x + direction)[0] - found.call(x - direction)[0]) / 2
    return found, abs(change / jnp.vdot(gradient, direction) - 1)


def _command(case: Case, peer: partial) -> float:
    """The time of the peer as a script over that of the command with a warm cache."""
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "x.npy"), case.data)
        name, *options = case.command.split()
        ours = [timed(folder, name, "x.npy", *options)[0] for _ in range(3)]
        script = (
            "import numpy; from experiments.benchmark import baselines; "
            f"baselines.{peer.func.__name__}(numpy.load('x.npy'), **{peer.keywords})"
        )
        return min(run_python(folder, "-c", script)[0] for _ in range(2)) / min(ours)


def measure(case: Case) -> list[Any]:
    peers = {peer: best_threads(peer, case.data, budget=_BUDGET) for peer in case.peers}
    peer = min(peers, key=peers.__getitem__)
    x, size = jnp.asarray(case.data), 32 if case.data.size < 10**4 else 2
    batch, traced = jnp.stack([x] * size), case.traced or case.function

    found = jax.block_until_ready(case.function(case.data))
    times = [best_threads(case.function, case.data, budget=_BUDGET)]
    errors = [case.error(found), case.peer_error(peer(case.data)) if case.peer_error else "", ""]
    programs = [compiled(traced, x), compiled(jax.vmap(traced), batch)]
    times.append(seconds(programs[0].call, x, budget=_BUDGET))
    times.append(seconds(programs[1].call, batch, budget=_BUDGET) / size)
    ratios = [peers[peer] / t for t in times] + ["", ""]
    if case.smooth:
        gradient, errors[2] = _gradient(case, x)
        programs.append(gradient)
        ratios[3] = 2 * peers[peer] / seconds(gradient.call, x, budget=_BUDGET)
    if case.command:
        ratios[4] = _command(case, peer)
    name = f"{peer.func.__name__} {peer.keywords.get('solver', '')}".strip()
    costs = (" / ".join(show(getattr(p, x), 2) for p in programs) for x in ("seconds", "megabytes"))
    return [case.name, name, 1e3 * peers[peer], *ratios, *errors, *costs]


def main(only: str = "") -> None:
    header(
        "The peer's time over ours; compiling and memory are for jit / vmap / grad",
        *("task", "peer", "peer ms", "plain", "jit", "vmap", "grad", "command"),
        *("error", "peer error", "gradient error", "compile s", "MB"),
    )
    for case in cases():
        if only in case.name:
            row(*measure(case))
