"""Running on several hosts."""

from functools import partial
from importlib import import_module
from typing import Any

import jax


def _start_on_loopback(host: str) -> None:
    """Start the backends. Gloo would listen on the address of the host's name.

    JAX has no option for that, so the address goes in through a private function of jaxlib.
    """
    try:
        private: Any = import_module("jaxlib._jax")
        original = private.make_gloo_tcp_collectives
    except ImportError, AttributeError:
        jax.distributed.shutdown()
        raise RuntimeError(
            f"the collectives of JAX {jax.__version__} cannot be kept on loopback; on a network "
            "that you trust, give this host's name as the coordinator"
        ) from None
    private.make_gloo_tcp_collectives = partial(original, hostname=host)
    try:
        jax.devices()
    finally:
        private.make_gloo_tcp_collectives = original


def connect(coordinator: str, processes: int, process_id: int) -> None:
    """Join a ``jax.distributed`` job. Call it in every process before any other JAX work.

    Process 0 listens on ``coordinator`` ("HOST:PORT") alone, not on every interface. With a
    loopback address the CPU collectives stay on loopback too. JAX does not authenticate its
    peers, so use other addresses only on a network that you trust.

    Args:
        coordinator: The address of process 0, the same in every process.
        processes: The number of processes in the job.
        process_id: This one's number, from 0.

    >>> connect("127.0.0.1:9000", processes=2, process_id=0)  # doctest: +SKIP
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
        _start_on_loopback(host)
