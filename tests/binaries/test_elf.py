"""`dump` and `verify` on ELF files and static libraries that LLVM's tools write."""

import json
import re
import struct
from pathlib import Path

import pytest

from tests.support import cli, elf, files, llvm

pytestmark = pytest.mark.judge

FRAMES = (Path(__file__).parents[1] / "sources" / "frames.c").read_text()
FRAMES = re.sub(r".*(__try|use\(arguments\)).*", "", FRAMES)  # these are for Windows
TWO = elf.frames("f", "g")


@pytest.fixture
def run(tmp_path):
    def run(command, data, *options):
        (tmp_path / "input").write_bytes(data)
        return cli.jitunwind(command, tmp_path / "input", *options)

    return run


@pytest.fixture
def verdicts(run):
    def verdicts(data, *options):
        result = run("verify", data, "--json", *options)
        report = json.loads(result.output)
        assert (result.status, result.errors) == (bool(report["wrong"] or report["missing"]), "")
        return report

    return verdicts


def names(report):
    """Of the entries that are not proved."""
    groups = ("wrong", "unknown", "missing")
    return {group: [it["name"] for it in report[group]] for group in groups if report[group]}


FORMS = {
    "object": lambda data: data,
    "partly linked": lambda data: elf.linked(data, "-r"),
    "library": lambda data: elf.linked(data, "-shared"),
    "executable": lambda data: elf.linked(data, "--entry=f", "--defsym=elsewhere=g"),
}
SECTIONS = [".eh_frame", ".debug_frame", ".eh_frame, .debug_frame"]


@pytest.mark.parametrize("sections", SECTIONS)
@pytest.mark.parametrize("form", FORMS)
def test_each_kind_of_file_and_section(verdicts, form, sections):
    slip = elf.frames("slip").replace("x19, -16", "x19, -8")
    bare = re.sub(r"\.cfi_.*", "", elf.frames("bare"))
    source = f".cfi_sections {sections}\n{TWO}{slip}{bare}"
    report = verdicts(FORMS[form](elf.assembled(source)))
    assert (report["proved"], names(report)) == (2, {"wrong": ["slip"], "missing": ["bare"]})
    assert report["wrong"][0]["findings"][0]["affects_call"]
    assert {"offset": 4, "instruction": "str x19, [sp, #16]"}.items() <= next(
        line for line in report["wrong"][0]["directives"] if ".cfi_offset x19, -16" in line["after"]
    ).items()


def test_a_slip_that_no_call_meets(run, verdicts):
    data = elf.assembled(elf.frames("f").replace(".cfi_def_cfa_offset 0", ""))
    (finding,) = verdicts(data)["wrong"][0]["findings"]
    assert (finding["instruction"], finding["affects_call"]) == ("ret", False)
    assert "(no call is affected)" in run("verify", data).output
    assert verdicts(data, "--calls-only")["proved"] == 1


def test_calls_only_wants_no_entry_for_a_function_without_calls(verdicts):
    data = elf.assembled(".globl f\nf:\nsub sp, sp, #16\nadd sp, sp, #16\nret")
    assert names(verdicts(data)) == {"missing": ["f"]}
    assert names(verdicts(data, "--calls-only")) == {}


def test_a_frame_that_is_described_before_it_is_made(verdicts):
    early = elf.frames("f").replace(".cfi_startproc", ".cfi_startproc\n.cfi_def_cfa_offset 32")
    assert verdicts(elf.assembled(early))["wrong"][0]["offset"] == 0


@pytest.mark.parametrize("options", ["-O0 -fPIC", "-O2 -fPIC -ffunction-sections", "-Oz -fPIC"])
def test_an_object_is_judged_as_it_is_once_linked(verdicts, options):
    data = elf.compiled(FRAMES, *options.split())
    image = elf.linked(data, "-shared")
    before, after = verdicts(data, "--calls-only"), verdicts(image, "--calls-only")
    assert before["proved"] == after["proved"] > 10
    assert names(before) == names(after) == {}


@pytest.mark.parametrize("form", ["object", "library"])
@pytest.mark.parametrize("table", [".word 1f - table", ".quad 1f"])
def test_a_case_is_followed_through_a_relocated_table(verdicts, table, form):
    jump = (
        "ldrsw x2, [x1, x0, lsl #2]\nadd x2, x2, x1" if "-" in table else "ldr x2, [x1, x0, lsl #3]"
    )
    source = f"""
        .data
        table: {table}
        .text
        .globl f
        f: .cfi_startproc
        cmp x0, #0
        b.hi 2f
        adrp x1, table
        add x1, x1, :lo12:table
        {jump}
        br x2
        1: sub sp, sp, #16
        add sp, sp, #16
        2: ret
        .cfi_endproc
    """
    (wrong,) = verdicts(FORMS[form](elf.assembled(source)))["wrong"]
    assert wrong["findings"][0]["instruction"] == "add sp, sp, #16"


def test_data_among_code_is_no_function(verdicts):
    words = ".word 0xa9bf7bfd, 0xa8c17bfd, 0xd65f03c0"  # a whole frame, if they were code
    assert names(verdicts(elf.assembled(f"{TWO}\n.globl table\ntable: {words}"))) == {}


def test_the_fdes_of_dropped_functions_are_left_out(verdicts):
    source = "".join(f'.section .text.{name}, "ax"\n{elf.frames(name)}' for name in "fg")
    data = elf.assembled(f".cfi_sections .debug_frame\n{source}")
    report = verdicts(elf.linked(data, "--entry=f", "--gc-sections"))
    assert (report["proved"], names(report)) == (1, {})


def test_compressed_debug_frames(verdicts):
    source = f".cfi_sections .debug_frame\n{elf.frames(*'abcdefgh')}"
    data = elf.assembled(source, "--compress-debug-sections=zlib")
    assert len(data) < len(elf.assembled(source))
    assert verdicts(data)["proved"] == 8


def test_cfi_that_no_rule_can_say_is_unknown_and_not_bad(run, verdicts):
    # DW_CFA_def_cfa_expression, with a product of two registers
    odd = ".cfi_escape 0x0f, 5, 0x70, 0, 0x71, 0, 0x1e\nret"
    data = elf.assembled(elf.frames("f").replace("    ret", odd))
    assert names(verdicts(data)) == {"unknown": ["f"]}
    result = run("dump", data)
    assert (result.status, "not read: " in result.output) == (0, True)


def test_no_option_of_the_library_is_advised(verdicts):
    lost = elf.frames("f").replace("mov x19, x0", "add sp, sp, x5")
    report = verdicts(elf.assembled(lost))
    (entry,) = report["wrong"] + report["unknown"]
    messages = [finding["message"] for finding in entry["findings"]]
    assert "`add sp, sp, x5` moves sp by an unknown amount" in messages


def test_dump_agrees_with_the_directives(run):
    source = TWO.replace(".cfi_startproc", ".cfi_startproc\n.cfi_personality 0x1b, routine")
    data = elf.assembled(f"{source}\nroutine: ret")
    assert run("dump", data, "--name", "g").output.splitlines()[:6] == [
        "ARM64 ELF object, 1 of 2 entries",
        "",
        "g at .text+0x1c",
        "rules 0x1c..0x38",
        "    0x001c  stp x29, x30, [sp, #-32]!         caller's sp = sp+0",
        "    0x0020  str x19, [sp, #16]                caller's sp = sp+32, x29 at -32, x30 at -24",
    ]
    (entry,) = json.loads(run("dump", data, "--address=0x20", "--json").output)["entries"]
    assert entry["handler"] == {"address": 0x38, "name": "routine", "lsda": None}
    assert entry["rules"][2] == {
        "offset": 8,
        "instruction": "mov x19, x0",
        "caller_sp": ["sp", 32],
        "saved": {"x19": -16, "x29": -32, "x30": -24},
        "key": None,
    }


def test_a_filter_finds_a_function_without_an_entry(verdicts):
    data = elf.assembled(TWO + re.sub(r"\.cfi_.*", "", elf.frames("bare")))
    for option in ("--name=bare", "--address=0x40"):
        report = verdicts(data, option)
        assert (report["proved"], names(report)) == (0, {"missing": ["bare"]})
    assert names(verdicts(data, "--name=f")) == {}


def test_the_address_that_matches_nothing_is_named(run):
    filters = [f"--address={address}" for address in (0, 4, 0x1C, 0x99, 0x37)]
    assert run("dump", elf.assembled(TWO), *filters).errors.endswith("no entry covers 0x99\n")


def test_names_stay_text(run):
    name = '"a\x1b[2Jb"'
    bare = re.sub(r"\.cfi_.*", "", elf.frames(name))
    output = run("verify", elf.archive({"\x1b[2J.o": elf.assembled(bare)})).output
    assert output.startswith("\\x1b[2J.o: a\\x1b[2Jb at .text+0x0\n")


@pytest.mark.parametrize("form", ["gnu", "bsd", "coff"])
def test_an_archive_is_read_member_by_member(run, verdicts, form):
    members = {
        "a.o": elf.assembled(TWO),
        "a_name_of_some_length.o": elf.assembled(re.sub(r"\.cfi_.*", "", elf.frames("bare"))),
        "windows.obj": files.two_functions(),
    }
    data = elf.archive(members, form)
    report = verdicts(data)
    assert (report["proved"], names(report)) == (4, {"missing": ["bare"]})
    assert report["missing"][0]["member"] == "a_name_of_some_length.o"
    entries = json.loads(run("dump", data, "--json", "--name=g").output)["entries"]
    assert [(entry["member"], entry["name"]) for entry in entries] == [("a.o", "g")]


def test_the_import_records_of_a_library_are_passed_over(verdicts):
    record = struct.pack("<4H2I2H", 0, 0xFFFF, 0, files.ARM64, 0, 8, 0, 0) + b"f\0a.dll\0"
    data = elf.archive({"a.dll": record, "b.obj": files.two_functions()}, "coff")
    assert verdicts(data)["proved"] == 2


def test_an_archive_does_not_pass_with_an_unread_member(run):
    bitcode = elf.compiled("void f(void) {}", "-flto")
    result = run("verify", elf.archive({"a.o": elf.assembled(TWO), "lto.o": bitcode}))
    assert (result.status, "lto.o: it is LLVM bitcode" in result.errors) == (2, True)
    assert result.output.endswith("2 proved, 0 wrong, 0 unknown\n")


def objcopy(option, data):
    return llvm.run("llvm-objcopy-22", option, "-", "-", source=data)


FOREIGN = {
    "for x64, not ARM64": lambda: elf.assembled("nop", triple="x86_64-linux-gnu"),
    "32-bit ARM": lambda: elf.assembled("nop", triple="armv7-linux-gnueabihf"),
    "big-endian": lambda: elf.assembled("nop", triple="aarch64_be-linux-gnu"),
    "a Mach-O file": lambda: elf.assembled("nop", triple="arm64-apple-macos"),
    "f.o: it is a Mach-O file": lambda: elf.archive(
        {"f.o": elf.assembled("nop", triple="arm64-apple-macos")}, "darwin"
    ),
    "not in the usual RELA form": lambda: elf.assembled(TWO, "--crel"),
    "only debug info": lambda: objcopy("--only-keep-debug", elf.assembled(TWO)),
    "section headers have been stripped": lambda: objcopy(
        "--strip-sections", FORMS["library"](elf.assembled(TWO))
    ),
    "truncated": lambda: elf.assembled(TWO)[:-1],
    "for the member at": lambda: elf.archives()[0][:-9],
}


@pytest.mark.parametrize("cause", FOREIGN)
def test_a_foreign_or_cut_off_file(run, cause):
    status, output, errors = run("verify", FOREIGN[cause]())
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert cause in errors


def test_sections_that_repeat_are_refused(run):
    data = elf.assembled(".zero 100000")
    (table,) = struct.unpack_from("<Q", data, 40)
    (count,) = struct.unpack_from("<H", data, 60)
    text = data[table + 128 : table + 192]
    data = data[:60] + struct.pack("<H", count + 1000) + data[62:] + 1000 * text
    assert "overlap or repeat" in run("verify", data).errors
