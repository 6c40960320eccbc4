"""Writes LLVM bitcode and DXIL containers, for the records that dxc never writes.

A block is a list of entries, and an entry a function of the block's abbreviation width.
Bits are kept as text, least significant first.
"""

import struct

MODULE, FUNCTION, SYMBOLS, METADATA = 8, 12, 14, 15
RETURN, SAME_LOCATION, LOCATION = 10, 33, 35


def fixed(value, width):
    return f"{value:0{width}b}"[::-1]


def vbr(value, width):
    rest, group = divmod(value, 1 << (width - 1))
    return fixed(group, width - 1) + ("1" + vbr(rest, width) if rest else "0")


def aligned(bits):
    return bits + "0" * (-len(bits) % 32)


def raw(entry_id, bits):
    return lambda before, width: before + fixed(entry_id, width) + bits


def record(code, *numbers):
    return raw(3, "".join(vbr(number, 6) for number in (code, len(numbers), *numbers)))


def string(text):
    return record(1, *text.encode())


def block(block_id, *entries):
    def write(before, width):
        body = ""
        for entry in entries:
            body = entry(body, 4)
        body = aligned(body + fixed(0, 4))
        header = aligned(before + fixed(1, width) + vbr(block_id, 8) + vbr(4, 4))
        return header + fixed(len(body) // 32, 32) + body

    return write


def bitcode(*blocks):
    bits = "".join(each("", 2) for each in blocks)
    return b"BC\xc0\xde" + int(bits[::-1], 2).to_bytes(len(bits) // 8, "little")


def module(metadata, **bodies):
    """A module with these metadata records, and a function for each keyword."""
    declarations = [record(8, 0, 0, 0) for _ in bodies]
    symbols = [record(1, index, *name.encode()) for index, name in enumerate(bodies)]
    functions = [block(FUNCTION, *body) for body in bodies.values()]
    return bitcode(
        block(
            MODULE, *declarations, block(METADATA, *metadata), block(SYMBOLS, *symbols), *functions
        )
    )


def container(program, part=b"ILDB"):
    body = struct.pack("<8x4sIII", b"DXIL", 0x100, 16, len(program)) + program
    header = struct.pack("<4s16xIIII", b"DXBC", 1, 44 + len(body), 1, 36)
    return header + struct.pack("<4sI", part, len(body)) + body


def every_kind():
    """One record of each kind, whose references all lead to the first record, and a function."""
    lengths = {16: 3, 12: 5, 13: 3, 14: 3, 15: 6, 17: 12, 18: 16, 19: 3, 20: 15, 21: 19, 22: 5}
    lengths |= {23: 4, 24: 5, 25: 3, 26: 5, 27: 11, 28: 9, 29: 3, 30: 8, 31: 6, 32: 6}
    nodes = [record(code, 0, 1, 0, *[1] * (length - 3)) for code, length in lengths.items()]
    call = block(METADATA, record(7, 1, 2, 3, 9, 0))
    body = [call, record(RETURN), record(LOCATION, 4, 5, 10, len(nodes) + 1)]
    return module(nodes, main=[*body, record(RETURN), record(SAME_LOCATION)])
