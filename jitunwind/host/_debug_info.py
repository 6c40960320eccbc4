"""Writes the little of DWARF 4 that gives a debugger the source lines of one function.

https://dwarfstd.org/doc/DWARF4.pdf, sections 6.2 and 7.5
"""

import struct

from jitunwind._cfi.encoding import sleb, uleb
from jitunwind.host._function import Function

_VERSION, _ADDRESS_SIZE = 4, 8
_TAG_COMPILE_UNIT, _TAG_SUBPROGRAM = 0x11, 0x2E
_AT_NAME, _AT_STMT_LIST, _AT_LOW_PC, _AT_HIGH_PC, _AT_EXTERNAL = 0x03, 0x10, 0x11, 0x12, 0x3F
_FORM_ADDR, _FORM_STRING, _FORM_SEC_OFFSET, _FORM_FLAG_PRESENT = 0x01, 0x08, 0x17, 0x19
_UNIT, _FUNCTION = b"\1", b"\2"  # the codes of the two abbreviations

_NAME_AND_RANGE = _AT_NAME, _FORM_STRING, _AT_LOW_PC, _FORM_ADDR, _AT_HIGH_PC, _FORM_ADDR
_ABBREVIATIONS = bytes(
    [
        *(*_UNIT, _TAG_COMPILE_UNIT, True, *_NAME_AND_RANGE, _AT_STMT_LIST, _FORM_SEC_OFFSET, 0, 0),
        *(*_FUNCTION, _TAG_SUBPROGRAM, False, *_NAME_AND_RANGE, _AT_EXTERNAL, _FORM_FLAG_PRESENT),
        *(0, 0, 0),
    ]
)

_COPY, _ADVANCE_PC, _ADVANCE_LINE, _SET_FILE, _SET_COLUMN = b"\1", b"\2", b"\3", b"\4", b"\5"
_SET_PROLOGUE_END, _END_SEQUENCE, _SET_ADDRESS = b"\x0a", b"\0\1\1", b"\0\x09\2"
# Addresses count in bytes, every row is a statement, and no special opcode is used.
_LINE_PARAMETERS = bytes([1, 1, True, 0, 1, 13])
_OPERAND_COUNTS = bytes([0, 1, 1, 1, 1, 0, 0, 0, 1, 0, 0, 1])  # of the standard opcodes


def debug_sections(function: Function) -> dict[str, bytes]:
    """By their names. A function without lines needs none."""
    if not function.lines:
        return {}
    return {
        ".debug_abbrev": _ABBREVIATIONS,
        ".debug_info": _compile_unit(function),
        ".debug_line": _line_table(function),
    }


def _compile_unit(function: Function) -> bytes:
    first, code = function.lines[0], struct.pack("<2Q", function.address, function.end)
    entries = _UNIT + _string(first.file) + code + bytes(4)
    # Given a subprogram, `break NAME` stops at its first line, which a branch before it may skip.
    if first.address == function.address:
        entries += _FUNCTION + _string(function.name) + code
    return _with_length(struct.pack("<HIB", _VERSION, 0, _ADDRESS_SIZE) + entries + b"\0")


def _line_table(function: Function) -> bytes:
    files = dict.fromkeys(each.file for each in function.lines if each.line)
    no_folders, no_folder_time_or_size = b"\0", bytes(3)
    names = b"".join(_string(file) + no_folder_time_or_size for file in files) + b"\0"
    header = _with_length(_LINE_PARAMETERS + _OPERAND_COUNTS + no_folders + names)
    program = _line_program(function, {file: number for number, file in enumerate(files, 1)})
    return _with_length(struct.pack("<H", _VERSION) + header + program)


def _line_program(function: Function, files: dict[str, int]) -> bytes:
    """Code without a source lies between sequences, since gdb skips a row whose line is 0."""
    program, line = bytearray(), 0  # 0 between sequences
    ends = [*(each.address for each in function.lines[1:]), function.end]
    for row, end in zip(function.lines, ends, strict=True):
        if row.line:
            if not line:
                program += _SET_ADDRESS + struct.pack("<Q", row.address)
            if row.address == function.address:  # or debuggers take the whole row for a prolog
                program += _SET_PROLOGUE_END
            program += _SET_FILE + uleb(files[row.file]) + _SET_COLUMN + uleb(row.column)
            program += _ADVANCE_LINE + sleb(row.line - (line or 1)) + _COPY
            program += _ADVANCE_PC + uleb(end - row.address)
        elif line:
            program += _END_SEQUENCE
        line = row.line
    return bytes(program + _END_SEQUENCE if line else program)


def _string(text: str) -> bytes:
    return text.encode() + b"\0"


def _with_length(data: bytes) -> bytes:
    return struct.pack("<I", len(data)) + data
