"""Runs the server: opens its socket, and starts and stops its workers."""

import gc
import ipaddress
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import uvicorn
from fastapi import FastAPI
from uvicorn.supervisors import Multiprocess

from mindrec.errors import ConfigError, MindrecError
from mindrec.serving.connection import KEEP_ALIVE_SECONDS, Connection
from mindrec.serving.metrics import SHARED_FOLDER

log = logging.getLogger(__name__)

DRAIN_SECONDS = 20
# uvicorn kills a worker that is silent for this long, and a new one is silent while it imports.
WORKER_SILENCE_SECONDS = 120
GIL_SWITCH_SECONDS = 0.0002


class _Workers(Multiprocess):
    """uvicorn's supervisor, which here looks at the workers only once one of them has exited.

    It would otherwise often ping a worker that is just dying, and wait `WORKER_SILENCE_SECONDS`
    for the answer before it starts a new one.
    """

    def keep_subprocess_alive(self) -> None:
        if any(worker.exitcode is not None for worker in self.processes):
            super().keep_subprocess_alive()

    def terminate_all(self) -> None:
        # While any process holds the socket, the port accepts connections that nobody will answer.
        for listener in self.sockets:
            listener.close()
        super().terminate_all()


def serve(
    build_app: Callable[[], FastAPI], host: str, port: int, *, workers: int, loopback_only: bool
) -> None:
    """Serves until the process is told to stop. Each worker calls `build_app`, which is pickled."""
    with _naming_the_address(host, port):
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    if loopback_only and not ipaddress.ip_address(address[0]).is_loopback:
        raise ConfigError(
            f"without a key, anyone who can reach {host} could read users' clicks and make any "
            "write that is on: set MINDREC_API_KEY, or pass --no-key if something else guards it"
        )
    # Threads that wait for one another stall as soon as anything else wants a core, and a server's
    # batches are too small to gain from them.
    torch.set_num_threads(1)
    # With several workers this app is not served, but building it reports a fault once, and before
    # the port is taken.
    app = build_app()
    with _naming_the_address(host, port):
        listener = _listen(family, address)
    configure = partial(
        uvicorn.Config,
        http=Connection,
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
        timeout_worker_healthcheck=WORKER_SILENCE_SECONDS,
    )
    if workers == 1:
        _tune_interpreter()
        uvicorn.Server(configure(app)).run([listener])
        return
    del app
    gc.collect()
    with tempfile.TemporaryDirectory(prefix="mindrec-metrics-") as shared:
        os.environ[SHARED_FOLDER] = shared
        config = configure(partial(_start_worker, build_app), factory=True, workers=workers)
        _Workers(config, [listener]).run()


def _start_worker(build_app: Callable[[], FastAPI]) -> FastAPI:
    """Sets up one of several worker processes, and returns its app."""
    logging.basicConfig(format="worker %(process)d: %(message)s")
    logging.captureWarnings(True)
    logging.getLogger("mindrec").setLevel(logging.INFO)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    try:
        app = build_app()
    except MindrecError as error:
        # uvicorn replaces a worker that exits, so this one is tried again while the others serve.
        log.error("can't start: %s", error)
        sys.exit(1)
    _tune_interpreter()
    log.info("ready")
    return app


def _stop_with_parent() -> None:
    """Keeps a worker from holding on to the port after its parent has been killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    signal.raise_signal(signal.SIGTERM)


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


def _listen(family: socket.AddressFamily, address: tuple) -> socket.socket:
    listener = socket.create_server(address, family=family, backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    host, port = listener.getsockname()[:2]
    url_host = f"[{host}]" if ":" in host else host
    log.info("serving on http://%s:%d (API page: /docs)", url_host, port)
    return listener
