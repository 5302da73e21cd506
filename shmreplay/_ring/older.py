"""Where layout versions 1 and 2 kept compressed values, so that such a file can be upgraded.

A row had two words for each. In a heap, a circle of bytes, they were the value's position, and its
length with a checksum. In a pool they were its first block, and its length; each block had a link
to the next. A value that did not shrink was kept as it is.
"""

import math

import numpy as np

from .._shm.header import round_up
from .._values.types import Array

FIRST_WITH_STORES = 3
_HEAP_HEAD, _MAX_BLOCKS, _LOW = 128, 2**32 - 1, 2**32 - 1


class OldStore:
    def __init__(self, is_pool: bool, wanted: int, values: int, raw_row: int) -> None:
        self.is_pool, self.heap_bytes, self.nbytes = is_pool, wanted, _HEAP_HEAD + wanted
        if is_pool:
            size = round_up(math.isqrt(8 * wanted // values) + 1, 16)
            if values + -(-(wanted + raw_row) // size) > _MAX_BLOCKS:
                size = round_up(-(-(wanted + raw_row) // max(1, _MAX_BLOCKS - values)), 16)
            self.blocks, self.block_bytes = values + -(-(wanted + raw_row) // size), size
            self._links_at = round_up(-(-self.blocks // 4096) * 8, 128)
            self._blocks_at = self._links_at + round_up(8 * self.blocks, 128)
            self.nbytes = self._blocks_at + self.blocks * size

    def value(self, memory: Array, where: int, seal: int, nbytes: int) -> bytes | None:
        """From the store's bytes and a row's two words. None if it had been overwritten."""
        from lz4 import block

        if not 0 < (length := seal >> 32) <= nbytes:
            return None
        find = self._in_pool if self.is_pool else self._in_heap
        data = find(memory, where, seal, length)
        try:
            data = block.decompress(data, nbytes) if data and length < nbytes else data
        except block.LZ4BlockError:
            return None
        return data if len(data) == nbytes else None

    def _in_heap(self, memory: Array, position: int, seal: int, length: int) -> bytes:
        from xxhash import xxh3_64_intdigest

        heap, start = memory[_HEAP_HEAD : self.nbytes], position % self.heap_bytes
        data = heap[start : start + length].tobytes()
        data += heap[: length - len(data)].tobytes()
        return b"" if (xxh3_64_intdigest(data) ^ seal) & _LOW else data

    def _in_pool(self, memory: Array, first: int, seal: int, length: int) -> bytes:
        links = memory[self._links_at : self._blocks_at].view(np.uint64)
        blocks = memory[self._blocks_at : self.nbytes].reshape(self.blocks, self.block_bytes)
        chain = [first & _LOW]
        while len(chain) * self.block_bytes < length and chain[-1] < self.blocks:
            chain.append(links.item(chain[-1]) & _LOW)
        return blocks[chain].tobytes()[:length] if chain[-1] < self.blocks else b""
