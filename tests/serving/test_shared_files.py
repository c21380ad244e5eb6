"""A server's workers share one copy of each large file, which nothing in the folder can harm."""

import sys
from pathlib import Path

import psutil
import pytest

from tests.serving.test_server import ids

EVERY_FILE_IS_LARGE = "from mindrec.storage import mapping; mapping.MIN_MAPPED_BYTES = 1"


def mapped_histories(process):
    """Returns the inode and the name of each mapping of a file of histories."""
    lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    return {tuple(line.split()[4:6]) for line in lines if "histories-" in line}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares the copies")
def test_workers_share_a_copy_and_outlive_files_that_are_overwritten(server_process, saved, model):
    with server_process(saved, "--workers", "2", setup=EVERY_FILE_IS_LARGE) as (client, server):

        def mappings():
            return [mapped_histories(each) for each in psutil.Process(server.pid).children()]

        for _ in range(2):
            next(line for line in server.stderr if "ready" in line)
        first, second = mappings()
        assert first == second
        assert all(name.startswith("/memfd:") for _, name in first)
        for path in saved.glob("*.safetensors"):
            path.write_bytes(b"")
        expected = model.recommend([1])["item_id"].tolist()
        for _ in range(10):
            asked = client.post("/recommend", json={"user": 1}, headers={"Connection": "close"})
            assert ids(asked) == expected
        assert mappings() == [first, second]
