import argparse
import re
from contextlib import ExitStack, contextmanager

import httpx
import pandas as pd
import pytest
from fastapi.testclient import TestClient

from mindrec.cli import deploy
from mindrec.serving import service
from mindrec.serving.access import Access
from tests.forked import Forked


@pytest.fixture(scope="session")
def shop(fit_small, small):
    """A model with dates, kinds and attributes. Shared between tests: don't change it."""
    events = small.events.assign(
        timestamp=pd.to_datetime(small.events["timestamp"], unit="s"),
        event=["purchase" if row % 4 == 0 else "view" for row in range(len(small.events))],
    )
    items = small.items["item_id"]
    stock = pd.DataFrame(
        {"item_id": items, "stock": items % 3, "launch": pd.Timestamp("2024-05-01")}
    )
    return fit_small(events).set_items(stock)


class Client(TestClient):
    def ask(self, route, **body):
        """Posts a request that must succeed, and returns its response."""
        response = self.post(route, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def listed(self, **body):
        return [item["item_id"] for item in self.ask("/recommend", **body)["items"]]

    def metric(self, series):
        return float(re.search(rf"^{re.escape(series)} (.*)", self.get("/metrics").text, re.M)[1])

    def catch_up(self):
        """Does what the background tasks do twice a second."""
        service = self.app.state.service
        self.portal.call(service._merge_facts)
        service.follow_folders()


@pytest.fixture
def open_server(monkeypatch):
    """Serves a folder in this process, with the flags of `mindrec serve`, and gives a `Client`.

    The server looks at its folder and store only when the test calls `catch_up`.
    """
    monkeypatch.setattr(service, "FOLLOW_SECONDS", 10**6)
    monkeypatch.setattr(service, "RECORD_SECONDS", 10**6)
    with ExitStack() as running:

        def start(folder, *flags, api_key=None, admin_key=None):
            parser = argparse.ArgumentParser()
            deploy.add_serve_arguments(parser)
            args = parser.parse_args(map(str, ["--model", folder, "--device", "cpu", *flags]))
            access = Access(api_key, admin_key, args.no_key)
            return running.enter_context(Client(deploy._build_app(args, access)))

        yield start


@pytest.fixture(scope="session")
def server_process(tmp_path_factory):
    """Runs `mindrec serve` on loopback with the key "sesame", and gives (client, process).

    The admin's key is "open". `setup` is Python code to run before the command.
    """

    @contextmanager
    def start(folder, *flags, setup=""):
        command = ["mindrec", "serve", "--model", folder, "--port", 0, "--device", "cpu", *flags]
        # A server that is killed leaves its temporary files behind.
        scratch = str(tmp_path_factory.mktemp("server"))
        variables = {"MINDREC_API_KEY": "sesame", "MINDREC_ADMIN_KEY": "open", "TMPDIR": scratch}
        with Forked(*command, setup=setup, variables=variables) as process:
            line = next(line for line in process.stderr if "serving on" in line)
            url = re.search(r"http://127\.0\.0\.1:\d+", line)[0]
            headers = {"X-API-Key": "sesame"}
            with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
                yield client, process

    return start
