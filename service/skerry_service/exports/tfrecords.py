"""TFRecord framing: a record's length and then its bytes, each with a masked CRC-32C after it.

zlib's CRC has another polynomial, and this one use does not repay a compiled dependency.
"""

import struct
from collections import defaultdict
from collections.abc import Sequence

_CASTAGNOLI = 0x82F63B78
_MASK = 0xA282EAD8


def _remainder(byte: int) -> int:
    for _ in range(8):
        byte = (byte >> 1) ^ (_CASTAGNOLI * (byte & 1))
    return byte


_TABLE = struct.pack("<256I", *map(_remainder, range(256)))
_TABLE_BY_BYTE = [_TABLE[index::4] for index in range(4)]


def framed(records: Sequence[bytes]) -> bytes:
    lengths = [struct.pack("<Q", len(record)) for record in records]
    by_size = defaultdict(list)
    for part in {*lengths, *records}:
        by_size[len(part)].append(part)
    checks = {
        part: _masked(crc)
        for parts in by_size.values()
        for part, crc in zip(parts, _crcs(parts), strict=True)
    }
    pairs = zip(lengths, records, strict=True)
    return b"".join([part + checks[part] for pair in pairs for part in pair])


def _crcs(parts: Sequence[bytes]) -> tuple[int, ...]:
    """The usual table-driven CRC, on parts of one size in lockstep, so that its loops run in C.

    `state[i]` is one long integer that holds byte i of every part's CRC.
    """
    count, size, joined = len(parts), len(parts[0]), b"".join(parts)
    ones = int.from_bytes(b"\xff" * count)
    state = [ones] * 4
    for position in range(size):
        indexes = (state[0] ^ int.from_bytes(joined[position::size])).to_bytes(count)
        looked_up = (int.from_bytes(indexes.translate(table)) for table in _TABLE_BY_BYTE)
        state = [a ^ b for a, b in zip(looked_up, [*state[1:], 0], strict=True)]
    crcs = bytearray(4 * count)
    for index, lane in enumerate(state):
        crcs[index::4] = (lane ^ ones).to_bytes(count)
    return struct.unpack(f"<{count}I", crcs)


def _masked(crc: int) -> bytes:
    return struct.pack("<I", ((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF)
