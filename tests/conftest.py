import copy
import functools
import gc
import hashlib
import http.server
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import zipfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

import mindrec
from tests.forked import Forked

pytest_plugins = ["tests.storage.postgres"]

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

ROOT = Path(__file__).parents[1]


def pytest_configure(config):
    """The test processes share the cores, and small models gain nothing from threads."""
    os.environ["OMP_NUM_THREADS"] = "1"
    # The variable comes too late for the libraries that this process has already loaded.
    torch.set_num_threads(1)
    threadpool_limits(1)


def pytest_collection_finish():
    """Collect garbage less often: each full pass walks all the objects of torch and pandas."""
    gc.set_threshold(50_000)


def pytest_make_parametrize_id(val, argname):
    """Keep bytes out of test names: an archive's hold the time, and workers' names must agree."""
    return argname if isinstance(val, bytes) else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def no_outside_hosts(monkeypatch):
    monkeypatch.setenv("MINDREC_MIRROR", "no-downloads://")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.fixture(scope="session")
def public_data():
    def find(name):
        path = Path(os.environ.get("MINDREC_DATA", ROOT / "no-data")) / name
        if not path.exists():
            pytest.skip(f"needs {name} in the folder that MINDREC_DATA names")
        return path

    return find


@pytest.fixture(scope="session")
def small():
    """A log that trains in about a second, with features on both sides."""
    data = mindrec.demo_data(users=120, items_per_topic=20)
    return data._replace(
        users=pd.DataFrame({"user_id": range(1, 121), "plan": ["free", "paid"] * 60})
    )


@pytest.fixture(scope="session")
def fit_small(small):
    def fit(events=None, *, preset="default", index="auto", device="cpu", options=None, **settings):
        config = mindrec.Config.preset(
            preset, **{"dim": 16, "epochs": 2, "window": 12, "batch_size": 256, **settings}
        )
        arguments = {"item_features": small.items, "user_features": small.users, **(options or {})}
        model = mindrec.Recommender(config, device=device, index=index)
        return model.fit(small.events if events is None else events, **arguments)

    return fit


@pytest.fixture(scope="session")
def model(fit_small):
    """Shared between tests: don't change it."""
    return fit_small(encoder_layers=1, epochs=5)


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture(scope="session")
def planted():
    """(data, holdout, model): the default model on planted topics, without their features."""
    data = mindrec.demo_data()
    train, test = mindrec.split(data.events)
    return data, test, mindrec.Recommender(mindrec.Config(epochs=8), device="cpu").fit(train)


@pytest.fixture(scope="session")
def grocer():
    """100 days of dated baskets.

    Each user has two topics and a staple, and looks at an item before some visits. Every five days
    another of the items 121 to 140 comes into fashion, for fifteen days.
    """
    rng = np.random.default_rng(0)
    rows = []
    for user in range(1, 201):
        own = 1 + (rng.choice(6, 2, replace=False)[:, None] * 20 + np.arange(20)).ravel()
        staple, *others = rng.permutation(own)
        for visit, day in enumerate(np.sort(rng.uniform(0, 100, 8))):
            fashion = 121 + max(0, int(day / 5) - rng.integers(3))
            basket = [staple, fashion, *others[3 * visit : 3 * visit + 2]]
            rows += [(user, others[3 * visit + 2], day - 0.01, "view")] * (visit % 2)
            rows += [(user, item, day, "purchase") for item in rng.permutation(basket)]
    events = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp", "event"])
    events["timestamp"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(
        events["timestamp"], "D"
    ).dt.round("s")
    aisles = np.repeat(["bakery", "dairy", "drinks", "fish", "fruit", "spices", "seasonal"], 20)
    items = pd.DataFrame({"item_id": np.arange(1, 141), "aisle": aisles})
    items["title"] = items["aisle"].str.title() + " no. " + items["item_id"].astype(str)
    return mindrec.Dataset(events, items)


@pytest.fixture(scope="session")
def grocer_model(grocer):
    """Shared between tests: don't change it."""
    config = mindrec.Config(dim=16, epochs=5, window=12, batch_size=256, encoder_layers=0)
    return mindrec.Recommender(config, device="cpu").fit(grocer.events, item_features=grocer.items)


@pytest.fixture
def own_grocer(grocer_model):
    """A copy of `grocer_model` that a test may change."""
    return copy.copy(grocer_model)


@pytest.fixture
def small_csv(small, tmp_path):
    small.events.to_csv(tmp_path / "clicks.csv", index=False)
    return tmp_path / "clicks.csv"


@pytest.fixture
def cli(capsys):
    """Run `mindrec ...` in this process: (status, stdout, stderr)."""
    from mindrec.cli import main

    def run(*arguments, entry=main):
        capsys.readouterr()
        try:
            status = entry([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def run_page(cli, tmp_path, monkeypatch):
    """Run a Markdown page's examples in order, in a scratch folder. Returns how many ran."""
    if not shutil.which("curl"):
        pytest.skip("the examples use curl")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "localhost")

    def free_port():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return str(listener.getsockname()[1])

    def run_line(line, running):
        program, *arguments = shlex.split(
            line.replace("python -m mindrec.", "mindrec "), comments=True
        )
        if arguments[0] == "serve":
            port = [] if "--port" in arguments else ["--port", "0"]
            words = [word for word in arguments if word != "&"]
            server = running.enter_context(Forked(program, *words, *port))
            assert any("serving on" in line for line in server.stderr)
        elif program == "curl":
            assert subprocess.check_output([program, *arguments]).startswith(b"{")
        else:
            status, _, err = cli(*arguments)
            assert status == 0, err

    def run(path):
        page = path.read_text().replace("8000", free_port())
        names = {"__name__": path.stem}
        blocks = re.findall(r"```(sh|python)\n(.*?)```", page, re.S)
        assert len(blocks) == page.count("```") // 2 - page.count("```text")
        with ExitStack() as running:
            for language, code in blocks:
                if language == "python":
                    exec(code, names)
                else:
                    for line in code.splitlines():
                        run_line(line, running)
        return len(blocks)

    return run


@pytest.fixture
def python():
    """Run Python code in a new process, and return what it printed."""

    def run(code, *arguments):
        done = subprocess.run(
            [sys.executable, "-c", code, *map(str, arguments)],
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """An empty data cache, and a folder that a loopback server offers as the download mirror."""
    folder = tmp_path / "mirror"
    folder.mkdir()

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Quiet, directory=folder)
    )
    threading.Thread(
        target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True
    ).start()
    monkeypatch.setenv("MINDREC_MIRROR", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("MINDREC_DATA", str(tmp_path / "cache"))
    yield folder
    server.shutdown()
    server.server_close()


@pytest.fixture
def local_wheel(tmp_path, monkeypatch):
    """Offer pip a wheel with these members. Returns the (requirement, sha256) that pins it."""

    def build(members):
        path = tmp_path / "carrier-1.0-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            wheel.writestr(
                "carrier-1.0.dist-info/METADATA",
                "Metadata-Version: 2.1\nName: carrier\nVersion: 1.0\n",
            )
            wheel.writestr(
                "carrier-1.0.dist-info/WHEEL",
                "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            )
            for name, content in members.items():
                wheel.writestr(name, content)
        monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
        return "carrier==1.0", hashlib.sha256(path.read_bytes()).hexdigest()

    return build
