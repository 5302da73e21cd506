import pytest


@pytest.fixture(params=[200, 2**20], ids="blocks of {} bytes".format)
def any_blocks(request, monkeypatch):
    monkeypatch.setattr("shmreplay._storage.blocks.BLOCK_BYTES", request.param)
