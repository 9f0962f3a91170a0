"""Running on several hosts."""

from functools import partial
from unittest import mock

import jax
from jaxlib import _jax


def connect(coordinator: str, processes: int, process_id: int) -> None:
    """Join a ``jax.distributed`` job. Call it in every process before any other JAX work.

    Process 0 listens on ``coordinator`` ("HOST:PORT") alone, not on every interface. With a
    loopback address the CPU collectives stay on loopback too. JAX does not authenticate its
    peers, so use other addresses only on a network that you trust.
    """
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdecimal() or not 0 <= process_id < processes:
        raise ValueError(
            f"expected a coordinator HOST:PORT and a process id below the number of processes, "
            f"not {coordinator!r} and {process_id} of {processes}"
        )
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )
    if host == "localhost" or host.startswith("127."):
        # Gloo would listen on the address of the host's name, and JAX has no option to stop it.
        on_loopback = partial(_jax.make_gloo_tcp_collectives, hostname=host)
        with mock.patch.object(_jax, "make_gloo_tcp_collectives", on_loopback):
            jax.devices()
