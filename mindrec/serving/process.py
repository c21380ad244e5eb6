"""Runs the server: opens its socket, and starts its workers and its trainer under a supervisor."""

import gc
import ipaddress
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI
from prometheus_client import values

from mindrec.errors import ConfigError
from mindrec.serving.connection import KEEP_ALIVE_SECONDS, Connection
from mindrec.serving.memory import prepare_to_fork, release_free_memory
from mindrec.serving.metrics import SHARED_FOLDER
from mindrec.serving.service import Service
from mindrec.serving.supervisor import CONTEXT, Pulse, Supervised, supervise
from mindrec.storage.mapping import use_copies

DRAIN_SECONDS = 20
TICKS_PER_BEAT = 3  # uvicorn ticks ten times a second
TICKS_PER_RELEASE = 50
TRAINER_TIMEOUT_SECONDS = 120  # longer than any wait for the store
GIL_SWITCH_SECONDS = 0.0002


class _Worker(uvicorn.Server):
    """uvicorn's server, whose pulse beats while its event loop and its scoring threads go on."""

    def __init__(self, config: uvicorn.Config, service: Service, pulse: Pulse) -> None:
        super().__init__(config)
        self._service = service
        self._pulse = pulse

    async def on_tick(self, counter: int) -> bool:
        if counter % TICKS_PER_BEAT == 0 and not self._service.is_stuck:
            self._pulse.beat()
        if counter % TICKS_PER_RELEASE == 0:
            release_free_memory()
        return await super().on_tick(counter)


def serve(
    build_app: Callable[[], FastAPI],
    host: str,
    port: int,
    *,
    workers: int,
    worker_timeout: float,
    loopback_only: bool,
    on_ready: Callable[[str], None],
    trainer: Callable[[Pulse], None] | None = None,
) -> None:
    """Serves until the process is told to stop.

    Args:
        build_app: Each worker calls it.
        worker_timeout: The seconds after which a worker that hangs is replaced.
        on_ready: Called with the server's URL once it answers.
        trainer: Runs in a process of its own, beside the workers.
    """
    with _naming_the_address(host, port):
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    if loopback_only and not ipaddress.ip_address(address[0]).is_loopback:
        raise ConfigError(
            f"without a key, anyone who can reach {host} could read users' clicks and make any "
            "write that is on: set MINDREC_API_KEY, or pass --no-key if something else guards it"
        )
    with _naming_the_address(host, port):
        listener = _bound(family, address)
    replaced = CONTEXT.RawValue("Q")
    work = partial(_work, build_app, listener, replaced)
    children = [Supervised("worker", work, worker_timeout) for _ in range(workers)]
    if trainer is not None:
        train = partial(_without_the_port, trainer, listener)
        children.append(Supervised("trainer", train, TRAINER_TIMEOUT_SECONDS))

    def count_a_loss() -> None:
        replaced.value += 1

    with _shared_metrics() if workers > 1 else nullcontext():
        prepare_to_fork()
        # While any process holds the socket, the port accepts connections that nobody will answer.
        supervise(children, partial(on_ready, _url_of(listener)), count_a_loss, listener.close)


def _work(
    build_app: Callable[[], FastAPI], listener: socket.socket, replaced: Any, pulse: Pulse
) -> None:
    """Loads the model, and answers requests until SIGTERM."""
    # Threads that wait for one another stall as soon as anything else wants a core, and a server's
    # batches are too small to gain from them.
    torch.set_num_threads(1)
    shared = os.environ.get(SHARED_FOLDER)
    use_copies(Path(shared, "copies.lock") if shared else None)
    app = build_app()
    service: Service = app.state.service
    service.count_replaced = lambda: replaced.value
    config = uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    _tune_interpreter()
    _Worker(config, service, pulse).run([listener])


def _without_the_port(run: Callable[[Pulse], None], listener: socket.socket, pulse: Pulse) -> None:
    listener.close()
    run(pulse)


@contextmanager
def _shared_metrics() -> Iterator[None]:
    """Has the workers keep their counters in files, so that any of them can report the sums."""
    with tempfile.TemporaryDirectory(prefix="mindrec-metrics-") as shared:
        os.environ[SHARED_FOLDER] = shared
        # The client reads that variable when it is imported, which a fork does not repeat.
        values.ValueClass = values.get_value_class()
        yield


def _tune_interpreter() -> None:
    # Otherwise each full garbage collection walks all of torch's and pandas' objects, which
    # stalls requests for a tenth of a second.
    gc.freeze()
    # Each tensor operation releases the GIL, and by default would then wait 5 ms to get it back
    # from a thread that is busy with a heavy request.
    sys.setswitchinterval(GIL_SWITCH_SECONDS)


@contextmanager
def _naming_the_address(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"can't listen on {host}:{port} ({error}): choose another --host or --port"
        ) from error


def _bound(family: socket.AddressFamily, address: tuple) -> socket.socket:
    """Returns a socket that refuses connections until the first worker listens on it."""
    listener = socket.socket(family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        listener.bind(address)
    except OSError:
        listener.close()
        raise
    return listener


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    url_host = f"[{host}]" if ":" in host else host
    return f"http://{url_host}:{port}"
