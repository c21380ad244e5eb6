"""Fixtures that run a real PostgreSQL server on loopback, from `initdb` and `pg_ctl`."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

# The @ and the / must be escaped in a URL.
PASSWORD = "s3cret@pa/ss"
PASSWORD_IN_URL = "s3cret%40pa%2Fss"


def find_programs():
    """Returns the folder of PostgreSQL's programs, which Debian keeps off the PATH, or None."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    return found and Path(found).resolve().parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Postgres:
    """A server in a folder of its own. It won't run as root, so root runs it as `nobody`."""

    def __init__(self, programs, folder):
        self.programs = programs
        self.folder = folder
        self.user = "nobody" if os.geteuid() == 0 else None
        self.port = free_port()
        (folder / "password").write_text(PASSWORD)
        if self.user:
            for path in (folder, folder / "password"):
                shutil.chown(path, self.user)
        options = ["--auth=scram-sha-256", "--pwfile=password", "--encoding=UTF8", "--locale=C"]
        self._run("initdb", "--no-sync", "--username=shop", *options)

    @property
    def is_running(self):
        return (self.folder / "data/postmaster.pid").exists()

    def start(self):
        # Without fsync, a commit still survives the server's crash, though not the machine's.
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync=off -c shared_buffers=16MB"
        if not self.is_running:
            self._run("pg_ctl", "start", "--wait", "--log=log", "-o", options)

    def stop(self, mode="fast"):
        if self.is_running:
            self._run("pg_ctl", "stop", "--wait", f"--mode={mode}")

    def kill(self):
        """Ends all of its processes at once, so that the next start must recover."""
        self.stop("immediate")

    def new_store(self):
        """Returns the URL of an empty schema, which is much quicker to make than a database."""
        import psycopg

        self.start()
        url = f"postgresql://shop:{PASSWORD_IN_URL}@127.0.0.1:{self.port}/postgres"
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{url}?options=-csearch_path%3D{name}"

    def new_database(self, encoding):
        """Returns the URL of an empty database."""
        import psycopg

        url = self.new_store().partition("?")[0]
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")
        return url.removesuffix("postgres") + name

    def _run(self, program, *arguments):
        done = subprocess.run(
            [self.programs / program, "--pgdata=data", *arguments],
            cwd=self.folder,
            user=self.user,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(autouse=True)
def no_store_of_the_developer(monkeypatch):
    for name in ("MINDREC_STORE", "MINDREC_ERASURE_KEY", "PGPASSWORD"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def postgres():
    """The server of this test process. A test may stop it: the next `postgres_url` starts it."""
    programs = find_programs()
    if not programs:
        give_up = pytest.fail if os.environ.get("MINDREC_TESTS_NEED_POSTGRES") else pytest.skip
        give_up("needs PostgreSQL's initdb and pg_ctl, as from `apt-get install postgresql`")
    # Not under pytest's folder, which only its owner can enter.
    with tempfile.TemporaryDirectory(prefix="mindrec-postgres-") as folder:
        server = Postgres(programs, Path(folder))
        yield server
        server.kill()


@pytest.fixture
def postgres_url(postgres):
    """The URL of a place for a new store, with its password."""
    return postgres.new_store()


@pytest.fixture
def pooled(postgres):
    """Runs PgBouncer in transaction mode, and gives a function that points a URL at it.

    All its clients take turns in one session.
    """
    program = shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")
    if not program:
        pytest.skip("needs pgbouncer, as from `apt-get install pgbouncer`")
    port = free_port()
    (postgres.folder / "users").write_text(f'"shop" "{PASSWORD}"\n')
    lines = [
        "[databases]",
        f"* = host=127.0.0.1 port={postgres.port}",
        "[pgbouncer]",
        "listen_addr = 127.0.0.1",
        f"listen_port = {port}",
        "unix_socket_dir =",
        "auth_type = scram-sha-256",
        "auth_file = users",
        "pool_mode = transaction",
        "default_pool_size = 1",
    ]
    (postgres.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [program, "--quiet", "pgbouncer.ini"]
    with subprocess.Popen(command, cwd=postgres.folder, user=postgres.user) as process:
        try:
            assert any(is_listening() or time.sleep(0.02) for _ in range(1000))
            yield lambda url: url.replace(f":{postgres.port}/", f":{port}/")
        finally:
            process.kill()


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request):
    """Runs a test on both stores: with None for SQLite, and with `postgres_url`."""
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else None
