"""What other producers write must be read as pyelftools reads it, or as their source says."""

import io
import subprocess
from pathlib import Path

import pytest
from elftools.dwarf.callframe import FDE
from elftools.elf.elffile import ELFFile

import jitunwind as ju
from jitunwind import dwarf
from jitunwind._cfi.reader import read_fdes
from jitunwind._isa import ARM64
from tests.support import judges, linux, llvm
from tests.support.effort import THOROUGH

pytestmark = pytest.mark.judge

FRAMES = Path(__file__).parents[1] / "sources" / "frames.c"
TRIPLE = "aarch64-linux-gnu"
FUNCTION = """
.globl f, routine, table
.hidden f, routine, table
f: .cfi_startproc
nop
{}
ret
.cfi_endproc
routine: ret
.data
table: .quad 0
"""


def linked(tmp_path, unlinked):
    (tmp_path / "a.o").write_bytes(unlinked)
    options = [
        "--entry=0",
        "--image-base=0",
        "--unresolved-symbols=ignore-all",
        "-zmax-page-size=4096",
    ]
    subprocess.run([judges.tool("ld.lld-22"), *options, "a.o", "-o", "a"], cwd=tmp_path, check=True)
    return ELFFile(io.BytesIO((tmp_path / "a").read_bytes()))


def assembled(directives, *options):
    arguments = [f"-triple={TRIPLE}", "-filetype=obj", *options, "-o", "-"]
    return llvm.run("llvm-mc-22", *arguments, source=FUNCTION.format(directives).encode())


def fdes_of(elf):
    section = elf.get_section_by_name(".eh_frame")
    return dwarf.read_eh_frame("arm64", section.data(), address=section["sh_addr"])


def assert_same_rows(function, rules):
    ours = {offset for offset, _ in rules}
    theirs = {row["pc"] - function.address for row in function.rows} - {rules.length}
    assert rules.length == len(function.code)
    for offset in ours | theirs:
        rule = rules.at(offset)
        slots = {name: at for name, at in rule.saved.items() if at is not None}
        assert (rule.caller_sp, slots) == function.frame_at(offset)


@pytest.mark.parametrize("name", linux.LIBRARIES if THOROUGH else ("libcxxabi", "libgcc"))
def test_the_rows_of_a_library(name):
    data = judges.cached(f"linux-{name}.so").read_bytes()
    functions = sorted(linux.functions(data), key=lambda function: function.address)
    for function, fde in zip(functions, fdes_of(ELFFile(io.BytesIO(data))), strict=True):
        assert fde.address == function.address
        assert_same_rows(function, fde.rules)


def with_debug_frame(tmp_path, options):
    options += f" --target={TRIPLE} -O1 -fno-unwind-tables -fno-asynchronous-unwind-tables"
    source = FRAMES.read_bytes().partition(b"int variadic")[0].replace(b"_Thread_local", b"")
    unlinked = llvm.run("clang-22", *options.split(), "-xc", "-c", "-", "-o", "-", source=source)
    return linked(tmp_path, unlinked)


@pytest.mark.parametrize(
    ("options", "header"),
    [
        ("-gdwarf-2", "ffffffff 01"),
        ("-gdwarf-3", "ffffffff 03"),
        ("-gdwarf-5", "ffffffff 04"),
        ("-gdwarf-5 -gdwarf64", "ffffffffffffffff 04"),
    ],
)
def test_each_form_of_debug_frame(tmp_path, options, header):
    """pyelftools cannot read 64-bit lengths, so it gets the same code without them."""
    section = with_debug_frame(tmp_path, options).get_section_by_name(".debug_frame").data()
    assert bytes.fromhex(header) in section[:21]
    entries = with_debug_frame(tmp_path, options.split()[0]).get_dwarf_info().CFI_entries()
    theirs = [each for each in entries if isinstance(each, FDE)]
    for entry, fde in zip(read_fdes(ARM64, section, 0, is_debug_frame=True), theirs, strict=True):
        code, rows = bytes(fde["address_range"]), fde.get_decoded().table
        assert entry.start == fde["initial_location"]
        assert_same_rows(linux.Function(entry.start, code, rows), entry.rules)


@pytest.mark.parametrize("model", [[], ["--large-code-model"]])
@pytest.mark.parametrize("encoding", [0x00, 0x02, 0x03, 0x04, 0x0B, 0x0C, 0x1A, 0x1B, 0x1C, 0x9B])
def test_each_encoding_of_a_pointer(tmp_path, encoding, model):
    directives = f".cfi_personality {encoding}, routine\n.cfi_lsda {encoding & 0x7F}, table"
    elf = linked(tmp_path, assembled(directives, *model))
    at = {each.name: each["st_value"] for each in elf.get_section_by_name(".symtab").iter_symbols()}
    rules = ju.Rules("arm64", 8, {0: ju.Rule(("sp", 0))})
    assert fdes_of(elf) == [dwarf.Fde(at["f"], rules, at["routine"], encoding > 0x7F, at["table"])]


@pytest.mark.parametrize(
    ("directives", "rule"),
    [
        (".cfi_def_cfa x29, 16; .cfi_rel_offset x19, 8", ju.Rule(("x29", 16), {"x19": -8})),
        (".cfi_offset b8, 24; .cfi_undefined x20", ju.Rule(("sp", 0), {"d8": 24, "x20": None})),
        (".cfi_def_cfa_offset -32", ju.Rule(("sp", -32))),
        (".cfi_register x30, x15", ju.Rule(("sp", 0), {"x30": "x15"})),
        (".cfi_return_column x9", ju.Rule(("sp", 0), {"x30": "x9"})),
        (".cfi_offset x19, -8; .cfi_same_value x19", ju.Rule(("sp", 0))),
        (".cfi_negate_ra_state", ju.Rule(("sp", 0), key="A")),
        (".cfi_b_key_frame; .cfi_negate_ra_state", ju.Rule(("sp", 0), key="B")),
        # def_cfa_expression: breg31 8, deref, plus_uconst 16
        (".cfi_escape 0x0f, 5, 0x8f, 8, 0x06, 0x23, 16", ju.Rule((("sp", 8), 16))),
        # expression x19: breg29 -8
        (".cfi_escape 0x10, 19, 2, 0x8d, 0x78", ju.Rule(("sp", 0), {"x19": ("x29", -8)})),
    ],
)
def test_the_rule_after_some_directives(directives, rule):
    (fde,) = fdes_of(ELFFile(io.BytesIO(assembled(directives))))
    assert fde.rules.at(4) == rule


@pytest.mark.parametrize(
    ("directives", "cause"),
    [
        (".cfi_signal_frame", "signal frame"),
        (".cfi_mte_tagged_frame", "memory tags"),
        (".cfi_negate_ra_state_with_pc", "instruction 0x2c"),
        (".cfi_val_offset x19, -16", "instruction 0x14"),
        (".cfi_personality 0, routine; .cfi_lsda 0x9b, table", "indirect"),
        (".cfi_escape 0x2e, 16", "GNU_args_size"),
        (".cfi_escape 0x0f, 7, 0x8f, 0, 0x92, 46, 0, 0x1e, 0x22", "SVE"),
        (".cfi_escape 0x0f, 2, 0x8f, 8; .cfi_def_cfa_offset 16", "a CFA that has none"),
    ],
)
def test_what_no_rule_can_say_is_not_dropped(directives, cause):
    with pytest.raises(ju.UnwindError, match=cause):
        fdes_of(ELFFile(io.BytesIO(assembled(directives))))
