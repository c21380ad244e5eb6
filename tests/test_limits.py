import psutil
import pytest

from mindrec.limits import usable_memory

MACHINE = psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("memory.max", "1048576\n", 2**20),
        ("memory.max", "max\n", MACHINE),
        ("memory/memory.limit_in_bytes", "2097152\n", 2**21),
        ("memory/memory.limit_in_bytes", "9223372036854771712\n", MACHINE),
    ],
)
def test_a_containers_quota_bounds_the_memory(name, content, expected, tmp_path):
    (tmp_path / "memory").mkdir()
    (tmp_path / name).write_text(content)
    assert usable_memory(tmp_path) == expected
