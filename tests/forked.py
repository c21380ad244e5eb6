"""Runs `python -m MODULE` in a process of its own, without the seconds that its imports take.

The process is forked from one that has only done those imports. So, unlike a fork of the tests'
process, it inherits no patch, and no thread pool or lock that was in use.
"""

import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from contextlib import suppress

import psutil

CONTEXT = multiprocessing.get_context("forkserver")
# torch's optimisers import torch._dynamo.
CONTEXT.set_forkserver_preload(
    ["mindrec.cli.train", "mindrec.cli.deploy", "mindrec.serving.app", "torch._dynamo"]
)


def _run(module, arguments, setup, environment, stdout, stderr):
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # so that TMPDIR is read again
    # multiprocessing moved stdin to a descriptor that uvicorn's workers would not inherit.
    sys.stdin = os.fdopen(0)
    os.dup2(stdout.fileno(), 1)
    os.dup2(stderr.fileno(), 2)
    # A shell makes its background jobs ignore Ctrl-C, and their children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = [module, *arguments]
    exec(setup, {})
    runpy.run_module(module, run_name="__main__")


def _pipe():
    """Return a pipe's ends: a text file to read, and a connection that a child can be given."""
    reader, writer = CONTEXT.Pipe(duplex=False)
    with reader:
        return os.fdopen(os.dup(reader.fileno())), writer


class Forked:
    """A running module, with the methods of `subprocess.Popen` that tests need. Use it in a `with`.

    `setup` is Python code to run before the module, and `variables` are added to its environment.
    """

    def __init__(self, module, *arguments, setup="", variables=None):
        self.stdout, out = _pipe()
        self.stderr, err = _pipe()
        words = [str(argument) for argument in arguments]
        environment = os.environ | (variables or {})
        self._process = CONTEXT.Process(
            target=_run, args=(module, words, setup, environment, out, err)
        )
        with out, err:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        """Return the exit status, or None while it runs."""
        return self._process.exitcode

    def wait(self, timeout=200):
        """Return the exit status. Whatever it still prints must fit in a pipe."""
        self._process.join(timeout)
        assert self.poll() is not None, "it is still running"
        return self.poll()

    def terminate(self):
        self._process.terminate()

    def kill(self):
        """Kill the process and its descendants."""
        if self.poll() is None:
            # It may have ended a moment ago.
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(self.pid)
                for each in [process, *process.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
        self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.stdout.close()
        self.stderr.close()
