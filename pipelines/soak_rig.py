"""The soak test's own disk, database and servers, and the ways in which it breaks them."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

DISK_MEGABYTES = 400
_IN_NAMESPACE = "MINDREC_SOAK_HAS_NAMESPACE"


def enter_own_namespace() -> None:
    """Starts this program again where what it mounts is unseen by others, and ends with it."""
    if _IN_NAMESPACE not in os.environ:
        as_user = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
        command = ["unshare", "--mount", *as_user, *sys.orig_argv]
        os.execvpe(command[0], command, os.environ | {_IN_NAMESPACE: "1"})


@contextmanager
def small_disk(folder: Path) -> Iterator[Path]:
    """Mounts a file system in memory, so that filling it touches no real disk."""
    folder.mkdir()
    options = f"size={DISK_MEGABYTES}m"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "soak", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def filled(disk: Path) -> Iterator[Callable[[], None]]:
    """Takes all free space, and gives a function that takes what has been freed since."""
    assert disk.is_mount()
    assert shutil.disk_usage(disk).total <= DISK_MEGABYTES * 2**20

    def top_up() -> None:
        with suppress(OSError):
            while file.write(bytes(2**16)):
                pass

    try:
        with (disk / "ballast").open("wb", buffering=0) as file:
            top_up()
            yield top_up
    finally:
        (disk / "ballast").unlink()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Program:
    """A program that this test has started, and may kill and start again."""

    def __init__(self, command: list[str], log: Path, user: str | None = None) -> None:
        self.log = log
        self._command = command
        self._user = user
        self._process: psutil.Popen | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        """Starts it, unless it runs."""
        if self.is_running:
            return
        variables = {name: text for name, text in os.environ.items() if "MINDREC_" not in name}
        with self.log.open("a") as log:
            self._process = psutil.Popen(
                self._command,
                stdout=log,
                stderr=log,
                user=self._user,
                env=variables,
                cwd=self.log.parent,
            )

    def processes(self) -> list[psutil.Process]:
        """Returns its process and all descendants."""
        with suppress(psutil.NoSuchProcess):
            if self._process is not None and self.is_running:
                return [self._process, *self._process.children(recursive=True)]
        return []

    def kill(self) -> None:
        """Ends all its processes at once, as a power cut would."""
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if self._process is not None:
            self._process.wait()


class Postgres(Program):
    """A new database on a disk. It won't run as root, so root runs it as `nobody`."""

    def __init__(self, disk: Path, log: Path) -> None:
        on_debian = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
        initdb = shutil.which("initdb") or on_debian or sys.exit("this needs PostgreSQL's initdb")
        user = "nobody" if os.geteuid() == 0 else None
        data = str(disk / "postgres")
        setup = ["--auth=trust", "--username=soak", "--encoding=UTF8", "--wal-segsize=1", data]
        subprocess.run([initdb, *setup], user=user, cwd=disk, check=True, capture_output=True)
        port = free_port()
        self.url = f"postgresql://soak@127.0.0.1:{port}/postgres"
        program = str(Path(initdb).resolve().with_name("postgres"))
        options = ["-h", "127.0.0.1", "-p", str(port), "-k", "", "-c", "shared_buffers=16MB"]
        # Its other kind of shared memory would outlast a kill.
        options += ["-c", "dynamic_shared_memory_type=mmap", "-c", "max_wal_size=64MB"]
        super().__init__([program, "-D", data, *options], log, user)

    def is_up(self) -> bool:
        """Says whether it takes connections."""
        import psycopg

        try:
            psycopg.connect(self.url, connect_timeout=3).close()
        except psycopg.Error:
            return False
        return True


class Server(Program):
    """`mindrec serve` on a port of loopback. `setup` is Python code to run before it."""

    def __init__(self, flags: list[str], log: Path, setup: str = "") -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        code = f"{setup}\nimport mindrec.cli\nraise SystemExit(mindrec.cli.main())"
        super().__init__([sys.executable, "-c", code, "serve", "--port", str(port), *flags], log)

    def named(self, role: str) -> list[psutil.Process]:
        """Returns its living processes that the log calls "worker" or "trainer", oldest first."""
        living = {process.pid: process for process in self.processes()}
        pids = map(int, re.findall(rf"^{role} (\d+): ready$", self.log.read_text(), re.M))
        return [living[pid] for pid in pids if pid in living]

    def tasks(self) -> list[psutil.Process]:
        """Returns the process that is training, if there is one."""
        with suppress(psutil.NoSuchProcess):
            return [task for trainer in self.named("trainer") for task in trainer.children()]
        return []


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    """Waits for a condition, and returns whether it came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)
    return True
