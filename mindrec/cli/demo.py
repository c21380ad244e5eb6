"""The command `mindrec demo`."""

import argparse
import logging
import os
import tempfile
import webbrowser
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Thread

from mindrec.cli import deploy
from mindrec.console import demo
from mindrec.errors import needing_extra
from mindrec.serving.supervisor import CONTEXT
from mindrec.storage.facts import STORE_VARIABLE
from mindrec.system import between

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--port", type=between(0, 65_535), default=0, help="default: any free one")
    add("--no-browser", action="store_true", help="only print the console's address")


def run(args: argparse.Namespace) -> None:
    """Open the console on a made-up shop with simulated traffic. Nothing is kept."""
    with needing_extra("serve"):
        from mindrec.serving.access import ADMIN_KEY, API_KEY, CONSOLE
    # These may be those of a real shop, whose store must get no simulated traffic.
    for variable in (STORE_VARIABLE, API_KEY, ADMIN_KEY):
        os.environ.pop(variable, None)

    def open_browser(url: str) -> None:
        log.info("press Ctrl-C to end the demo")
        if not args.no_browser:  # which may return only when the browser is closed
            Thread(target=webbrowser.open, args=[url + CONSOLE], daemon=True).start()

    with tempfile.TemporaryDirectory(prefix="mindrec-demo-") as scratch:
        folder = Path(scratch) / "model"
        # The server's worker is forked from this process, and torch's threads don't survive that.
        with ProcessPoolExecutor(1, CONTEXT) as builder:
            builder.submit(demo.build, folder).result()
        parser = argparse.ArgumentParser()
        deploy.add_serve_arguments(parser)
        parser.set_defaults(notice=demo.NOTICE)
        flags = ["--console", "--events", "--record-lists", "--device=cpu", f"--port={args.port}"]
        deploy.run_serve(parser.parse_args([f"--model={folder}", *flags]), open_browser)
