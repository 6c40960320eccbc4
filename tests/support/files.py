"""Writes small PE images and COFF objects from the PE specification, with no linker."""

import struct
from typing import NamedTuple

ARM64, ARMNT, X64 = 0xAA64, 0x01C4, 0x8664
TEXT, XDATA, PDATA, EXPORTS = 0x1000, 0x2000, 0x3000, 0x4000
CODE_FLAGS, DATA_FLAGS = 0x60000020, 0x40000040
ADDR32NB, BRANCH26 = 2, 3

# stp x29, x30, [sp, #-16]!;  mov x29, sp;  blr x1;  ldp x29, x30, [sp], #16;  ret
FUNCTION = bytes.fromhex("fd7bbfa9 fd030091 20003fd6 fd7bc1a8 c0035fd6")
FUNCTION_PACKED = 0x00E00015
FUNCTION_XDATA = bytes.fromhex("05006008 e181e4e4")
FUNCTION_XDATA_WITH_HANDLER = bytes.fromhex("05007008 e181e4e4 00000000")
# push {r4, lr};  blx r1;  pop {r4, pc}
THUMB_FUNCTION = bytes.fromhex("10b5 8847 10bd")
THUMB_XDATA = bytes.fromhex("03002010 d4ffffff")


def pdata(*entries):
    return b"".join(struct.pack("<II", *entry) for entry in entries)


def image(code, xdata, table, *, machine=ARM64, exports=None, directories=None):
    """An image with sections at TEXT, XDATA, PDATA and EXPORTS. Only the last may pass 4 KiB."""
    export_data = _exports(exports) if exports else b""
    known = {0: (EXPORTS if exports else 0, len(export_data)), 3: (PDATA, len(table))}
    known |= directories or {}
    is_64_bit = machine != ARMNT
    optional = struct.pack("<H22x", 0x20B if is_64_bit else 0x10B)
    optional += struct.pack("<Q", 0x180000000) if is_64_bit else struct.pack("<4xI", 0x10000000)
    optional += struct.pack("<II16xII", 0x1000, 0x200, 0x5000, 0x400)
    optional += bytes(44 if is_64_bit else 28) + struct.pack("<I", 16)
    optional += pdata(*(known.get(index, (0, 0)) for index in range(16)))

    headers = b"MZ" + struct.pack("<58xI", 64) + b"PE\0\0"
    headers += struct.pack("<HH12xHH", machine, 4, len(optional), 0x2022) + optional
    body = b""
    for name, address, data in [
        (b".text", TEXT, code),
        (b".xdata", XDATA, xdata),
        (b".pdata", PDATA, table),
        (b".edata", EXPORTS, export_data),
    ]:
        stored = data + bytes(-len(data) % 0x200)
        flags = CODE_FLAGS if address == TEXT else DATA_FLAGS
        headers += struct.pack(
            "<8s4I12xI", name, len(data), address, len(stored), 0x400 + len(body), flags
        )
        body += stored
    return headers.ljust(0x400, b"\0") + body


def _exports(addresses):
    count = len(addresses)
    tables = [EXPORTS + 40 + size * count for size in (0, 4, 8, 10)]
    pointers, strings = [], b""
    for name in addresses:
        pointers.append(tables[3] + len(strings))
        strings += name + b"\0"
    header = struct.pack("<16x6I", 1, count, count, *tables[:3])
    arrays = struct.pack(f"<{2 * count}I{count}H", *addresses.values(), *pointers, *range(count))
    return header + arrays + strings


class Section(NamedTuple):
    name: bytes
    data: bytes
    relocations: tuple = ()  # offset, symbol index and type


class Symbol(NamedTuple):
    name: bytes
    section: int  # from 1; 0 is undefined
    offset: int = 0


def coff(sections, symbols, *, machine=ARM64, big=False):
    strings = bytearray(4)

    def long_name(name):
        strings.extend(name + b"\0")
        return len(strings) - len(name) - 1

    start = (56 if big else 20) + 40 * len(sections)
    table, body = b"", b""
    for name, data, relocations in sections:
        flags = CODE_FLAGS if name.startswith(b".text") else DATA_FLAGS
        field = name if len(name) <= 8 else b"/%d" % long_name(name)
        at = start + len(body)
        table += struct.pack(
            "<8s8xIII4xH2xI", field, len(data), at, at + len(data), len(relocations), flags
        )
        body += data + b"".join(struct.pack("<IIH", *each) for each in relocations)
    counts = len(sections), start + len(body), len(symbols)
    for name, section, offset in symbols:
        field = name if len(name) <= 8 else struct.pack("<4xI", long_name(name))
        body += struct.pack("<8sIiHBB" if big else "<8sIhHBB", field, offset, section, 0x20, 2, 0)
    if big:
        guid = struct.pack("<IHH", 0xD1BAA1C7, 0xBAEE, 0x4BA9) + bytes.fromhex("af20faf66aa4dcb8")
        header = struct.pack("<4H4x16s16x3I", 0, 0xFFFF, 2, machine, guid, *counts)
    else:
        header = struct.pack("<HH4xII4x", machine, *counts)
    return header + table + body + struct.pack("<I", len(strings)) + strings[4:]


def three_functions(middle=(TEXT + 20, XDATA), *, xdata=FUNCTION_XDATA, **options):
    """An ARM64 image of `first`, `second` and `third`, with this entry for the second."""
    table = pdata((TEXT, FUNCTION_PACKED), middle, (TEXT + 40, FUNCTION_PACKED))
    options.setdefault("exports", {b"first": TEXT, b"second": TEXT + 20, b"third": TEXT + 40})
    return image(FUNCTION * 3, xdata, table, **options)


def thumb_image(start=TEXT | 1):
    table = pdata((start, XDATA))
    return image(THUMB_FUNCTION, THUMB_XDATA, table, machine=ARMNT, exports={b"f": TEXT | 1})


def two_functions(second=((8, 1, ADDR32NB), (12, 2, ADDR32NB)), *, words=(0, 0), **options):
    """An ARM64 object, with these relocations and words in the second function's entry."""
    calling = FUNCTION[:8] + bytes.fromhex("00000094") + FUNCTION[12:]
    sections = [
        Section(b".text", FUNCTION),
        Section(b".text$second_function", calling, [(8, 0, BRANCH26)]),
        Section(b".xdata", FUNCTION_XDATA_WITH_HANDLER, [(8, 3, ADDR32NB)]),
        Section(b".pdata$both", pdata((0, FUNCTION_PACKED), words), [(0, 0, ADDR32NB), *second]),
    ]
    symbols = [
        Symbol(b"first", 1),
        Symbol(b"second_function", 2),
        Symbol(b"$unwind", 3),
        Symbol(b"__C_specific_handler", 0),
    ]
    return coff(sections, symbols, **options)


def thumb_object():
    sections = [
        Section(b".text", THUMB_FUNCTION + bytes.fromhex("00f000f8"), [(6, 0, 0x14)]),
        Section(b".xdata", THUMB_XDATA),
        Section(b".pdata", pdata((0, 0)), [(0, 0, ADDR32NB), (4, 1, ADDR32NB)]),
    ]
    return coff(sections, [Symbol(b"f", 1), Symbol(b"$unwind", 2)], machine=ARMNT)


def arm64ec_image():
    """x64 in the header and in the directory, and the ARM64 entry in the hybrid metadata."""
    config = struct.pack("<I196xQ", 208, 0x180000000 + XDATA + 208)
    metadata = struct.pack("<I60xII", 1, PDATA + 12, 8)
    table = bytes(12) + pdata((TEXT, FUNCTION_PACKED))
    directories = {3: (PDATA, 12), 10: (XDATA, 208)}
    return image(FUNCTION, config + metadata, table, machine=X64, directories=directories)
