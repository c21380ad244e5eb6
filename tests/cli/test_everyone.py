"""Lists for all users, from real workers that are started as torchrun starts them."""

import socket
from contextlib import ExitStack

import pandas as pd
import psutil
import pytest

from mindrec import ConfigError, Recommender
from mindrec.cli import parts
from mindrec.training.distributed import Workers
from tests.forked import Forked

# Rank 1 dies when it has written some of its part.
KILLED = """
import os
from mindrec.cli import parts

def write_parquet(blocks, path, write=parts.write_parquet):
    write([next(blocks)], path)
    os._exit(9)

parts.write_parquet = write_parquet
"""
# Rank 1 finds no model, so it can't have answered from one that has moved on since rank 0's load.
WITHOUT_MODEL = "from mindrec.cli import everyone; everyone.load_model = None"


@pytest.fixture
def run_workers():
    def run(size, *arguments, second_setup=""):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        loopback = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
        shared = {
            "TORCHELASTIC_RUN_ID": "test",
            "WORLD_SIZE": str(size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "GLOO_SOCKET_IFNAME": loopback,
        }
        with ExitStack() as running:
            workers = [
                running.enter_context(
                    Forked(
                        "mindrec",
                        *arguments,
                        setup=second_setup if rank == 1 else "",
                        variables=shared | {"RANK": str(rank)},
                    )
                )
                for rank in range(size)
            ]
            return [worker.wait() for worker in workers], workers[0].stderr.read()

    return run


def test_the_data_set_is_always_the_whole_of_one_run(run_workers, cli, saved, tmp_path):
    command = ["recommend", "--model", saved, "--device", "cpu", "--all", "--explore", 0.2]
    command += ["--attributes", "title", "--out"]
    out = tmp_path / "out" / "lists.parquet"
    cli(*command, tmp_path / "whole.parquet")
    whole = pd.read_parquet(tmp_path / "whole.parquet")
    assert whole["user_id"].nunique() == len(Recommender.load(saved).engine.interactions.users)

    assert run_workers(3, *command, out, second_setup=WITHOUT_MODEL)[0] == [0, 0, 0]
    pd.testing.assert_frame_equal(pd.read_parquet(out), whole, check_exact=True)
    assert [len(pd.read_parquet(part)) > 0 for part in out.iterdir()] == [True] * 3

    statuses, log = run_workers(2, *command, out, "-k", 3, second_setup=KILLED)
    assert statuses == [2, 9]
    assert "error: a worker has failed" in log
    pd.testing.assert_frame_equal(pd.read_parquet(out), whole, check_exact=True)

    (out.parent / f".lists.parquet.{'0' * 16}.partial").mkdir()  # as a killed rank 0 leaves it
    assert run_workers(2, *command, out, "-k", 3)[0] == [0, 0]
    assert pd.read_parquet(out).groupby("user_id").size().tolist() == [3] * (len(whole) // 10)
    assert list(out.parent.iterdir()) == [out]
    assert "is a folder, as torchrun's workers write" in cli(*command, out)[2]


def test_a_run_that_another_has_overtaken_publishes_nothing(tmp_path):
    out = tmp_path / "lists.parquet"

    def slow_blocks():
        yield pd.DataFrame({"run": [1]})
        parts.write_parts([pd.DataFrame({"run": [2]})], out, Workers(), parts=1)
        yield pd.DataFrame({"run": [1]})

    with pytest.raises(ConfigError, match="no other run"):
        parts.write_parts(slow_blocks(), out, Workers(), parts=1)
    assert pd.read_parquet(out)["run"].tolist() == [2]
    assert list(tmp_path.iterdir()) == [out]


def test_only_an_earlier_data_set_is_replaced(tmp_path):
    (tmp_path / "file.parquet").touch()
    for name in ("file.parquet", "lists.csv"):
        with pytest.raises(ConfigError, match="must name a folder"):
            parts.require_replaceable(tmp_path / name)
    out = tmp_path / "lists.parquet"
    out.mkdir()
    (out / "notes.txt").touch()
    with pytest.raises(ConfigError, match=r"other files .*notes\.txt"):
        parts.write_parts([pd.DataFrame({"run": [1]})], out, Workers(), parts=1)
    assert list(out.iterdir()) == [out / "notes.txt"]
