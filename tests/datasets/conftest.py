import functools

import pytest
from robots import write_lerobot


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """Takes `write_lerobot`'s options, and gives a folder that no test may change."""
    return functools.cache(lambda *kind: write_lerobot(tmp_path_factory.mktemp("robot"), *kind))


@pytest.fixture(params=[200, 2**20], ids="blocks of {} bytes".format)
def any_blocks(request, monkeypatch):
    monkeypatch.setattr("shmreplay._storage.blocks.BLOCK_BYTES", request.param)
