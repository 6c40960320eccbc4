"""`dump` and `verify` on files that are written here, and on damaged ones."""

import io
import json
import struct
from contextlib import redirect_stderr, redirect_stdout

import pytest

import jitunwind as ju
from jitunwind._binaries.detect import read_binary
from jitunwind._cli import main
from tests.support import cli, files
from tests.support.files import ADDR32NB, FUNCTION, FUNCTION_PACKED, TEXT, XDATA

COMMANDS = ["dump", "verify"]


@pytest.fixture
def run(tmp_path):
    def run(command, data, *options):
        (tmp_path / "input").write_bytes(data)
        return cli.jitunwind(command, tmp_path / "input", *options)

    return run


def parsed(result, status=0):
    assert (result.status, result.errors) == (status, "")
    return json.loads(result.output)


def patched(data, offset, layout, *values):
    data = bytearray(data)
    struct.pack_into(layout, data, offset, *values)
    return bytes(data)


def test_dump_as_text(run):
    result = run("dump", files.three_functions(), "--name", "second")
    assert result.output.splitlines() == [
        "ARM64 image, 1 of 3 entries",
        "",
        "second at 0x1014",
        "block 0x1014..0x1028  xdata, 8 bytes: 05006008 e181e4e4",
        "  prolog",
        "    0x1014  stp x29, x30, [sp, #-16]!         81        save_fplr_x x29/x30, 16",
        "    0x1018  mov x29, sp                       e1        set_fp x29",
        "  epilog",
        "    0x1020  ldp x29, x30, [sp], #16           81        save_fplr_x x29/x30, 16",
        "    0x1024  ret                               e4        end",
    ]


def test_dump_as_json(run):
    def code(offset, instruction, raw, meaning):
        return {"offset": offset, "instruction": instruction, "code": raw, "meaning": meaning}

    saves = "d4", "save_regs r4/lr, 8"
    epilog = [code(4, "pop {r4, pc}", *saves), code(None, None, "ff", "end")]
    assert parsed(run("dump", files.thumb_image(), "--json")) == {
        "format": "image",
        "machine": "ARMNT",
        "arch": "arm",
        "image_base": 0x10000000,
        "entries": [
            {
                "start": TEXT,
                "end": TEXT + 6,
                "name": "f",
                "place": None,
                "problem": None,
                "packed": None,
                "xdata": files.THUMB_XDATA.hex(),
                "xdata_address": XDATA,
                "phantom": [],
                "prolog": [code(0, "push {r4, lr}", *saves)],
                "epilogs": [{"start": 4, "end": 6, "condition": None, "codes": epilog}],
                "handler": None,
            }
        ],
    }


def test_columns_hold_for_long_offsets_and_codes():
    code = bytes(0xFFFC) + FUNCTION
    block = ju.Block("arm64", 0xFFFC, 0x10010, xdata=bytes.fromhex("05000010 e1e00010 00e4e4e4"))
    assert ju.dump(code, [block]).splitlines()[2:] == [
        "    0xfffc   stp x29, x30, [sp, #-16]!         e0 00 10 00  alloc_l 65536",
        "    0x10000  mov x29, sp                       e1           set_fp x29",
    ]


@pytest.mark.parametrize("big", [False, True])
def test_an_object(run, big):
    data = files.two_functions(big=big)
    first, second = parsed(run("dump", data, "--json"))["entries"]
    assert (first["name"], first["start"], first["end"]) == ("first", 0, 20)
    assert second["place"] == {"section": ".text$second_function", "number": 2, "offset": 0}
    assert second["handler"] == {"address": 0, "name": "__C_specific_handler"}
    assert second["start"] > first["end"]
    assert read_binary(data).program.relocated == {second["start"] + 8: 0}
    assert "second_function at .text$second_function+0x0" in run("dump", data).output
    assert parsed(run("verify", data, "--json")) == {
        "proved": 2,
        "wrong": [],
        "unknown": [],
        "missing": [],
    }


def test_a_handler_that_the_object_defines(run):
    sections = [
        files.Section(b".text", FUNCTION * 2),
        files.Section(b".xdata", files.FUNCTION_XDATA_WITH_HANDLER, [(8, 1, ADDR32NB)]),
        files.Section(b".pdata", bytes(8), [(0, 0, ADDR32NB), (4, 2, ADDR32NB)]),
    ]
    symbols = [files.Symbol(b"f", 1), files.Symbol(b"catcher", 1, 20), files.Symbol(b"x", 2)]
    (entry,) = parsed(run("dump", files.coff(sections, symbols), "--json"))["entries"]
    assert entry["handler"] == {"address": 20, "name": "catcher"}


def test_a_branch_with_an_addend_is_not_followed(run):
    data = files.two_functions().replace(bytes.fromhex("00000094"), bytes.fromhex("02000094"))
    assert list(read_binary(data).program.relocated.values()) == [None]
    assert "the branch at .text$second_function+0x8 has an addend" in run("verify", data).errors


def test_a_section_name_in_base_64():
    data = files.two_functions().replace(b"/4\0\0\0\0\0\0", b"//AAAAAE")
    assert b"//AAAAAE" in data
    assert read_binary(data).entries[1].place.section == ".text$second_function"


@pytest.mark.parametrize(
    ("field", "machine"),
    [(0xD11D, "ARM64 (ReadyToRun for Linux)"), (0xEC20, "ARM64 (ReadyToRun for macOS)")],
)
def test_ready_to_run(run, field, machine):
    data = files.three_functions(machine=field).replace(b".pdata", b".data\0")
    assert run("verify", data) == (
        0,
        f"{machine} image, 3 entries: 3 proved, 0 wrong, 0 unknown\n",
        "",
    )


def test_arm64ec(run):
    found = parsed(run("dump", files.arm64ec_image(), "--json"))
    assert found["machine"] == "ARM64EC"
    assert [entry["packed"] for entry in found["entries"]] == [FUNCTION_PACKED]


def test_an_image_without_a_table(run):
    data = files.image(FUNCTION, b"", b"")
    assert run("dump", data) == (0, "ARM64 image, 0 entries\n", "")
    assert parsed(run("verify", data, "--json")) == {
        "proved": 0,
        "wrong": [],
        "unknown": [],
        "missing": [],
    }


def test_verify_counts_offsets_from_the_entry(run):
    frees_24_bytes = bytes.fromhex("0500e010 e181e482 e4e4e4e4")
    data = files.three_functions(xdata=frees_24_bytes)
    report = parsed(run("verify", data, "--json"), status=1)
    (wrong,) = report["wrong"]
    assert (report["proved"], report["unknown"]) == (2, [])
    assert (wrong["start"], wrong["name"], wrong["offset"]) == (TEXT + 20, "second", 12)
    assert wrong["findings"][0]["instruction"] == "ldp x29, x30, [sp], #16"
    lines = run("verify", data).output.splitlines()
    assert lines[:2] == ["second at 0x1014", f"  wrong at +0xc: {wrong['message']}"]
    assert lines[-1] == "ARM64 image, 3 entries: 2 proved, 1 wrong, 0 unknown"


def test_unknown_is_not_a_failure(run):
    trap_frame = bytes.fromhex("01000008 e8e4e4e4")
    data = files.image(bytes.fromhex("200020d4"), trap_frame, files.pdata((TEXT, XDATA)))
    report = parsed(run("verify", data, "--json"))
    assert (report["proved"], report["wrong"], len(report["unknown"])) == (0, [], 1)


BAD_RECORDS = {
    "reserved flag 3": files.three_functions((TEXT + 20, FUNCTION_PACKED | 3)),
    "xdata at 0x7000 lies outside": files.three_functions((TEXT + 20, 0x7000)),
    "code at 0x9000 lies outside": files.three_functions((0x9000, FUNCTION_PACKED)),
    "not a multiple of 4": files.three_functions((TEXT + 22, XDATA)),
    "overlaps the next": files.three_functions((TEXT + 20, FUNCTION_PACKED + 4)),
    "its section ends at 0x103c": files.three_functions((TEXT + 20, FUNCTION_PACKED + 400)),
    "version is 1": files.three_functions(xdata=bytes.fromhex("05006408 e181e4e4")),
    "needs 12": files.three_functions(xdata=bytes.fromhex("05006010 e181e4e4")),
    "register pair": files.three_functions(xdata=bytes.fromhex("05006008 e6e4e4e4")),
}
BAD_RECORDS_OF_OBJECTS = {
    "code, at 0x8 in section 4 (.pdata$both), has no relocation": files.two_functions([]),
    "xdata, at 0xc": files.two_functions([(8, 1, ADDR32NB)]),
    "type 0x1, not ADDR32NB": files.two_functions([(8, 1, 1)]),
    "symbol 99": files.two_functions([(8, 99, ADDR32NB)]),
    "does not define": files.two_functions([(8, 3, ADDR32NB)]),
    "+0x14, outside that section": files.two_functions(words=(20, 0)),
    ".xdata+0x2 is not aligned": files.two_functions(words=(0, 2)),
    "reserved flag 3": files.two_functions([(8, 1, ADDR32NB)], words=(0, 3)),
}


def check_one_bad_record(run, data, cause, others):
    problems = [entry["problem"] for entry in parsed(run("dump", data, "--json"), 1)["entries"]]
    (problem,) = filter(None, problems)
    assert cause in problem
    assert f"  bad record: {problem}\n" in run("dump", data).output
    report = parsed(run("verify", data, "--json"), status=1)
    assert [(each["offset"], each["message"]) for each in report["wrong"]] == [(0, problem)]
    assert (report["proved"], report["unknown"], len(problems)) == (others, [], others + 1)
    return problems.index(problem)


@pytest.mark.parametrize("cause", BAD_RECORDS)
def test_a_bad_record_does_not_stop_the_rest(run, cause):
    assert check_one_bad_record(run, BAD_RECORDS[cause], cause, others=2) == 1


@pytest.mark.parametrize("cause", BAD_RECORDS_OF_OBJECTS)
def test_a_bad_record_of_an_object_does_not_stop_the_rest(run, cause):
    assert check_one_bad_record(run, BAD_RECORDS_OF_OBJECTS[cause], cause, others=1) == 1


@pytest.mark.parametrize(
    ("order", "stray"), [((3, 0, 1, 2), 0), ((1, 2, 3, 0), 3), ((0, 3, 1, 2), 1)]
)
def test_only_the_stray_entry_is_out_of_order(run, order, stray):
    table = files.pdata(*((TEXT + 20 * n, FUNCTION_PACKED) for n in order))
    data = files.image(FUNCTION * 4, b"", table)
    assert check_one_bad_record(run, data, "out of order", others=3) == stray


def test_a_table_that_ends_inside_an_entry(run):
    data = files.image(FUNCTION, b"", files.pdata((TEXT, FUNCTION_PACKED)) + bytes(4))
    assert check_one_bad_record(run, data, "ends with 4 bytes", others=1) == 1


def test_a_start_without_the_thumb_bit(run):
    assert check_one_bad_record(run, files.thumb_image(TEXT), "Thumb bit", others=0) == 0


IMAGE, OBJECT = files.three_functions(), files.two_functions()
FIRST_SECTION = IMAGE.index(b".text")
UNREADABLE = {
    "the file is empty": b"",
    "an ELF file": b"\x7fELF\2\1\1" + bytes(57),
    "a Mach-O file": bytes.fromhex("cffaedfe 0c000001"),
    "for the header of a member": b"!<arch>\n/               0",
    "it is text": b"db 1, 2, 3\n",
    "starts with 01 02 03 04": bytes(range(1, 40)),
    "import library": struct.pack("<4H", 0, 0xFFFF, 0, files.ARM64) + bytes(30),
    "/GL": struct.pack("<4H", 0, 0xFFFF, 1, files.ARM64) + bytes(60),
    "no PE signature": b"MZ" + bytes(200),
    "for x64, not ARM64 or Thumb-2: its machine field is 0x8664": files.three_functions(
        machine=files.X64
    ),
    "for x64 (ReadyToRun for Linux)": files.three_functions(machine=0xFD1D),
    "for x86": files.two_functions(machine=0x14C),
    "for an unknown machine": files.two_functions(machine=0x1234, big=True),
    "no precompiled ARM code": files.three_functions(
        machine=0x14C, directories={3: (0, 0), 14: (XDATA, 8)}
    ),
    "neither PE32 nor PE32+": patched(IMAGE, 88, "<H", 0x107),
    "has 1030 bytes, but needs 1536 for section .text": IMAGE[:1030],
    "for the section table": patched(IMAGE, 70, "<H", 0xFFFF),
    "only 4 of its 5 section headers": patched(IMAGE, 70, "<H", 5),
    "sections at 0x1ff0 and 0x2000 overlap": patched(IMAGE, FIRST_SECTION + 12, "<I", 0x1FF0),
    "(4294967288 bytes at 0x3000)": files.three_functions(
        directories={3: (files.PDATA, 0xFFFFFFF8)}
    ),
    "for the symbol table": patched(OBJECT, 12, "<I", 0xFFFFFFFF),
    "for section .text": patched(OBJECT, 36, "<I", 0xFFFFFFFF),
    "for the relocations of .text": patched(OBJECT, 52, "<H", 0xFFFF),
    "for the string table": OBJECT[:-1],
}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("cause", UNREADABLE)
def test_an_unreadable_file(run, tmp_path, command, cause):
    status, output, errors = run(command, UNREADABLE[cause], "--json")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert errors.startswith(f"jitunwind: {tmp_path / 'input'}: ")
    assert cause in errors


@pytest.mark.parametrize("command", COMMANDS)
def test_a_path_that_is_no_file(tmp_path, command):
    for path in (tmp_path, tmp_path / "missing"):
        result = cli.jitunwind(command, path)
        assert (result.status, result.output) == (2, "")
        assert result.errors.startswith(f"jitunwind: cannot read {path}: ")


@pytest.mark.parametrize("data", [IMAGE, OBJECT, files.two_functions(big=True)], ids=len)
def test_every_truncation_is_called_one(data):
    for size in range(4, len(data)):
        with pytest.raises(ju.UnwindError, match="truncated"):
            read_binary(data[:size])


def test_sections_that_all_name_the_same_bytes():
    header = struct.pack("<HH16x", files.ARM64, 2000)
    section = struct.pack("<8s8xII12xI", b".text", 80000, 20, files.CODE_FLAGS)
    with pytest.raises(ju.UnwindError, match="overlap or repeat"):
        read_binary(header + 2000 * section)


def test_entries_that_all_name_one_huge_xdata():
    xdata = struct.pack("<II", 5, 255 << 16 | 700) + bytes(4 * 700) + b"\xe3" * 1020
    data = files.image(FUNCTION, xdata, 500 * files.pdata((TEXT, XDATA)))
    with pytest.raises(ju.UnwindError, match="overlap or repeat"):
        read_binary(data)


def test_entries_that_all_quote_one_long_name():
    table = files.Section(b".pdata$" + 4000 * b"x", bytes(8 * 2000))
    with pytest.raises(ju.UnwindError, match="overlap or repeat"):
        read_binary(files.coff([table], []))


def test_a_fault_of_ours_is_not_blamed_on_the_file(run, monkeypatch):
    monkeypatch.setattr("jitunwind._cli.verdicts.verify_table", None)
    status, output, errors = run("verify", IMAGE)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert errors.startswith("jitunwind: internal error")


def test_damaged_exports_cost_only_the_names(run):
    data = patched(IMAGE, len(IMAGE) - 0x200 + 24, "<I", 0xFFFFFFFF)
    status, output, errors = run("dump", data)
    assert (status, output.count("entry at 0x")) == (0, 3)
    assert "warning: cannot read the names of its exports: the name table" in errors


@pytest.mark.parametrize("options", [(), ("--json",)])
@pytest.mark.parametrize("command", COMMANDS)
def test_names_cannot_drive_the_terminal(run, command, options):
    name = "\x1b]0;title\a\n\r\x7f\x9b\u202e".encode() + b"\xff"
    image = files.three_functions((TEXT + 20, 3), exports={name: TEXT + 20})
    obj = files.two_functions([(8, 3, ADDR32NB)]).replace(b"__C_specific_handler", name.ljust(20))
    cut = patched(OBJECT, 20, "<8s8xI", b"\x1b[2Jtitl", 1 << 30)
    for data in (image, obj, cut):
        _, output, errors = run(command, data, *options)
        assert "titl" in output + errors
        assert all(line.isprintable() for line in (output + errors).split("\n"))


@pytest.mark.parametrize(
    ("options", "names"),
    [
        (["--name", "first"], ["first"]),
        (["--name", "alias"], ["first"]),
        (["--name", "*ir*"], ["first", "?third@@YA[X]Z"]),
        (["--name", "?third@@YA[X]Z"], ["?third@@YA[X]Z"]),
        (["--address", "0x1013"], ["first"]),
        (["--address", "4116"], [None]),
        (["--address", "0x180001014", "--name", "first", "--address", "0x1000"], ["first", None]),
    ],
)
def test_filters(run, options, names):
    exports = {b"first": TEXT, b"alias": TEXT, b"?third@@YA[X]Z": TEXT + 40}
    data = files.three_functions(exports=exports)
    assert [e["name"] for e in parsed(run("dump", data, "--json", *options))["entries"]] == names
    assert parsed(run("verify", data, "--json", *options))["proved"] == len(names)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--name", "first", "--name", "firs?"], "no entry is named firs?"),
        (["--address", "0x103c"], "no entry covers 0x103c"),
        (["--address", "1a40"], "expected an address"),
    ],
)
def test_a_filter_that_finds_nothing_is_an_error(run, command, options, cause):
    status, output, errors = run(command, IMAGE, *options)
    assert (status, output) == (2, "")
    assert cause in errors


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("command", COMMANDS)
def test_a_progress_bar_only_on_a_terminal(run, tmp_path, command):
    plain = run(command, IMAGE)
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(Terminal()) as terminal:
        main([command, str(tmp_path / "input")])
    assert "0/3" in terminal.getvalue()
    assert (plain.errors, plain.output) == ("", output.getvalue())
