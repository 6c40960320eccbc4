"""Writes Windows PDBs with .NET methods, which compilers do only on Windows."""

import struct
import uuid

MAGIC = b"Microsoft C/C++ MSF 7.00\r\n\x1aDS\0\0\0"
DOTNET = uuid.UUID("c6ea3fc9-59b3-49d6-bc25-0902bbabb460").bytes_le
S_END, S_OEM, S_GMANPROC, S_LMANPROC = 0x0006, 0x0404, 0x112A, 0x112B


def words(*numbers):
    return struct.pack(f"<{len(numbers)}I", *numbers)


def padded(data, size=4):
    return data + bytes(-len(data) % size)


def container(streams, block_size=512):
    """Each stream lies backwards in the file. None is a deleted stream."""
    blocks = [bytes(block_size)] * 2

    def store(data):
        pieces = [data[at : at + block_size] for at in range(0, len(data), block_size)]
        blocks.extend(padded(piece, block_size) for piece in reversed(pieces))
        return words(*range(len(blocks), len(blocks) - len(pieces), -1))

    sizes = [0xFFFFFFFF if each is None else len(each) for each in streams]
    directory = words(len(streams), *sizes) + b"".join(store(each or b"") for each in streams)
    block_map = store(store(directory))
    header = MAGIC + words(block_size, 1, len(blocks) + 1, len(directory), 0) + block_map
    return padded(header, block_size) + b"".join(blocks)


def symbol(kind, body=b""):
    return struct.pack("<HH", len(padded(body)) + 2, kind) + padded(body)


def attribute(value, name="MD2", guid=DOTNET):
    return symbol(S_OEM, guid + words(0) + f"{name}\0".encode("utf-16-le") + value)


def symbols(*methods, kind=S_GMANPROC):
    """A module's stream. A method is its token, its name and the symbols inside it."""
    stream = words(4)
    for token, name, *inner in methods:
        fields = words(0, 0, 0, 0, token, 0) + bytes(5) + name.encode() + b"\0"
        end = len(stream) + len(symbol(kind, words(0, 0) + fields)) + sum(map(len, inner))
        stream += symbol(kind, words(0, end) + fields) + b"".join(inner) + symbol(S_END)
    return stream


def dbi(*modules):
    """The stream that lists modules. Each is its name, its stream and the size of its symbols."""
    listed = b"".join(
        padded(struct.pack("<34xHI24x", stream, size) + f"{name}\0object\0".encode())
        for name, stream, size in modules
    )
    no_files = words(len(modules), *[0] * len(modules))
    no_streams = words(0xFFFF) * 3
    sizes = words(len(listed), 0, 0, len(no_files))
    return words(0xFFFFFFFF, 19990903, 1) + no_streams + sizes + bytes(24) + listed + no_files


def of_modules(modules, block_size=512):
    """A PDB with a module of each name, which has those symbols."""
    listed = [(name, 5 + index, len(data)) for index, (name, data) in enumerate(modules.items())]
    info = words(20000404, 0, 1) + bytes(16) + words(0, 0, 1, 0, 0, 0)
    types = words(20040203, 56, 0x1000, 0x1000, 0, 0xFFFFFFFF, 4, 0x3FFFF) + bytes(24)
    streams = [each + words(0) for each in modules.values()]  # no references to global symbols
    return container([b"", info, types, dbi(*listed), None, *streams], block_size)


def of_blob(blob, block_size=512):
    """Three methods in two types. The first has the blob, and the last forwards to it."""
    forward = bytes.fromhex("04010000 04010000 0c000000 01000006")
    others = attribute(b"", "asyncMethodInfo"), attribute(b"", guid=bytes(16))
    first = symbols((0x06000001, "Run", *others, attribute(blob)), (0x06000002, ".ctor"))
    second = symbols((0x06000003, "Größe", attribute(forward)), kind=S_LMANPROC)
    return of_modules({"App.Program": first, "App.Shape": second}, block_size)
