"""Functions without an entry are found, and llvm-mc makes right entries of their directives."""

import json
import re
import subprocess

import pytest

from jitunwind import UnwindError
from jitunwind._binaries.detect import read_binary
from jitunwind._binaries.directives import directives, listing
from jitunwind._binaries.missing import missing_entries
from tests.support import llvm
from tests.support.cli import jitunwind
from tests.support.judges import tool

WINDOWS, LINUX, THUMB = "aarch64-windows", "aarch64-linux", "thumbv7-windows"

FRAMED = "stp x29, x30, [sp, #-16]!; blr x0; ldp x29, x30, [sp], #16; ret"
ARM64_FUNCTIONS = {
    "chained": """stp x29, x30, [sp, #-48]!; stp x19, x20, [sp, #16]; str d8, [sp, #32]; mov x29, sp
        adrp x19, table; bl elsewhere; fmov d8, x0; cbz x0, 1f; blr x19
        1: ldr d8, [sp, #32]; ldp x19, x20, [sp, #16]; ldp x29, x30, [sp], #48; ret""",
    "two_exits": """str x30, [sp, #-16]!; bl elsewhere; cbz x0, 1f; ldr x30, [sp], #16; b elsewhere
        1: mov x0, #1; ldr x30, [sp], #16; ret""",
    "early_exit": f"cbnz x0, 1f; ret; 1: {FRAMED}",
    "scratch": "sub sp, sp, #4096; str x0, [sp]; add sp, sp, #4096; ret",
    "signed": "pacibsp; str x30, [sp, #-16]!; blr x0; ldr x30, [sp], #16; autibsp; ret",
}
THUMB_FUNCTIONS = {
    "saves": """push {r4, r5, r11, lr}; vpush {d8}; sub sp, #8; bl elsewhere
        add sp, #8; vpop {d8}; pop {r4, r5, r11, pc}""",
    "tail_call": "push {r4, lr}; blx r0; pop.w {r4, lr}; b.w elsewhere",
}


def assembled(triple, source):
    options = f"-triple={triple}", "-mattr=" + ("+neon" if triple == THUMB else "+pauth")
    return llvm.run("llvm-mc-22", *options, "-filetype=obj", "-o", "-", source=source.encode())


def exported(functions):
    return "".join(f".globl {name}\n{name}:\n{body}\n" for name, body in functions.items())


def missing(data):
    binary = read_binary(data)
    found = missing_entries(binary)
    return {binary.names.get(each.start, [None])[0]: each for each in found}


@pytest.mark.parametrize("triple", [WINDOWS, LINUX])
def test_leaves_and_data_need_no_entry(triple):
    functions = {
        "leaf": "cbz x0, 1f; ldr x0, [sp]; 1: ret",
        "thunk": "adrp x16, elsewhere; ldr x16, [x16]; br x16",
        "spoils": "mov x19, #0; ret",
        "calls": "bl elsewhere; brk #1",
        "allocates": "cbz x0, 1f; sub sp, sp, #16; add sp, sp, #16; 1: ret",
        "borrows": "mov x9, x19; mov x19, #0; mov x19, x9; ret",
        "in_a_case": f"adr x9, 1f; add x9, x9, x0, lsl #2; br x9; 1: ret; {FRAMED}",
        "numbers": ".word 0xd10043ff, 0x94000100, 0xffffffff",  # sub sp, and a call
    }
    found = missing(assembled(triple, exported(functions)))
    assert {name: each.message.partition("but ")[2] for name, each in found.items()} == {
        "calls": "`bl .+0x0` at +0x0 calls",
        "allocates": "`sub sp, sp, #16` at +0x4 moves sp",
        "borrows": "`mov x19, #0` at +0x4 changes x19",
        "in_a_case": "`stp x29, x30, [sp, #-16]!` at +0x10 moves sp",
    }


@pytest.mark.parametrize("triple", [WINDOWS, LINUX])
def test_a_function_is_found_by_any_label_and_once(triple):
    source = f"""
        local: {FRAMED}
        .globl looping
        looping: str x30, [sp, #-16]!; again: bl .Lnameless; cbz x0, again; ldr x30, [sp], #16; ret
        .Lnameless: {FRAMED}"""
    found = missing(assembled(triple, source))
    extents = {name: (each.start, each.end) for name, each in found.items()}
    assert extents == {"local": (0, 16), "looping": (16, 36), None: (36, 52)}


@pytest.mark.parametrize("triple", [WINDOWS, LINUX, THUMB])
def test_a_stripped_image_shows_what_is_called(triple, tmp_path):
    kind, framed = "cfi" if triple == LINUX else "seh", FRAMED
    if triple == THUMB:
        framed = "push {r4, lr}; blx r0; pop {r4, pc}"
    opening = {"cfi": ".cfi_startproc", "seh": ".seh_proc main; .seh_endprologue"}[kind]
    source = f"""
        .globl main
        main: {opening}; bl .Lveneer; bl .Lcalled; bl .Lleaf; b main; .{kind}_endproc
        .Lveneer: b .Lbehind
        .Lleaf: {"bx lr" if triple == THUMB else "ret"}
        .Lcalled: {framed}
        .Lbehind: {framed}"""
    (path := tmp_path / "f.o").write_bytes(assembled(triple, source))
    image = tmp_path / "image"
    link = [tool("lld-link-22"), "/entry:main", "/subsystem:console", f"/out:{image}"]
    if triple == LINUX:
        link = [tool("ld.lld-22"), "-s", "-e", "main", "-o", image]
    subprocess.run([*link, path], check=True)
    binary = read_binary(image.read_bytes())
    first, second = missing_entries(binary)
    size = 6 if triple == THUMB else 16
    assert (first.end - first.start, second.start, second.end) == (
        size,
        first.end,
        first.end + size,
    )


PUSH, POP = "stp x29, x30, [sp, #-16]!", "ldp x29, x30, [sp], #16"
OPENINGS = {
    LINUX: f""".cfi_startproc; {PUSH}; .cfi_def_cfa_offset 16
        .cfi_offset x29, -16; .cfi_offset x30, -8""",
    WINDOWS: f".seh_proc f; {PUSH}; .seh_save_fplr_x 16; .seh_endprologue",
}
CLOSINGS = {LINUX: ".cfi_endproc", WINDOWS: ".seh_endproc"}


@pytest.fixture
def verified(tmp_path):
    def verify(triple, body, *options):
        (path := tmp_path / "f.o").write_bytes(assembled(triple, exported({"f": body})))
        return json.loads(jitunwind("verify", path, "--json", *options).output)

    return verify


@pytest.mark.parametrize("triple", [WINDOWS, LINUX])
@pytest.mark.parametrize(
    ("inside", "outside", "last"),
    [
        ("nop", f"blr x0; {POP}; ret", 16),
        ("blr x0", f"blr x0; {POP}; ret", 16),
        ("cbz x0, 1f; brk #1", f"1: blr x0; {POP}; ret", 20),
        ("cbz x0, 1f; brk #1", f".globl g; g: ret; 1: blr x0; {POP}; ret", None),
    ],
)
def test_an_entry_that_ends_too_soon_is_wrong(triple, inside, outside, last, verified):
    body = f"{OPENINGS[triple]}; {inside}; {CLOSINGS[triple]}; {outside}"
    found = verified(triple, body, "--calls-only")
    [wrong] = found["wrong"]
    assert any("ends too soon" in each["message"] for each in wrong["findings"])
    assert not found["missing"]
    assert (wrong["directives"][-1]["offset"] if "directives" in wrong else None) == last


@pytest.mark.parametrize(
    ("inside", "outside"),
    [
        ("bl abort", "nop; add x0, x0, #1; ret"),  # a leaf that has lost its name
        ("b 1f; 2: brk #1", "1: ldr x0, [x0]; b 2b"),  # the veneer for a Cortex-A53 erratum
    ],
)
def test_not_all_that_follows_an_entry_belongs_to_it(inside, outside, verified):
    found = verified(LINUX, f"{OPENINGS[LINUX]}; {inside}; .cfi_endproc; {outside}")
    assert (found["proved"], found["missing"]) == (1, [])


@pytest.mark.parametrize(
    ("body", "extent"),
    [
        (f".cfi_startproc; cbz x0, 1f; ret; .cfi_endproc; 1: {FRAMED}", (8, 24)),
        (f".cfi_startproc; nop; .cfi_endproc; {FRAMED}", (4, 20)),
        (f"cbz x0, 1f; .cfi_startproc; ret; .cfi_endproc; 1: {FRAMED}", (8, 24)),
        ("sub sp, sp, #16; .cfi_startproc; add sp, sp, #16; ret; .cfi_endproc", (0, 12)),
        (f"b 1f; .word 0; 1: {FRAMED}", (0, 24)),
        (f".type f, %function; .word 0xd503245f; {FRAMED}", (0, 20)),
    ],
)
def test_a_frame_is_found_beside_an_entry_and_behind_data(body, extent, verified):
    found = verified(LINUX, body)
    assert [(each["start"], each["end"]) for each in found["missing"]] == [extent]
    assert not any("directives" in each for each in found["wrong"])


def with_directives(body, lines):
    """Each statement of the body is one instruction, perhaps with a label."""
    statements = re.split(r"[;\n]", body)
    pairs = zip(statements, lines, strict=True)
    return "\n".join(text for each, line in pairs for text in (*line.before, each, *line.after))


@pytest.mark.parametrize("triple", [WINDOWS, LINUX, THUMB])
def test_the_directives_assemble_and_are_proved(triple, tmp_path):
    functions = THUMB_FUNCTIONS if triple == THUMB else ARM64_FUNCTIONS
    if triple == LINUX:
        functions = functions | {
            "saves_late": """stp x29, x30, [sp, #-32]!; mov x29, sp; str x19, [sp, #16]
                sub sp, sp, x0; blr x1; mov sp, x29
                ldr x19, [sp, #16]; ldp x29, x30, [sp], #32; ret""",
            "in_a_register": "mov x15, x30; mov x30, #0; ret x15",
        }
    bare = assembled(triple, exported(functions))
    binary, found = read_binary(bare), missing(bare)
    assert list(found) == list(functions)
    mended = {
        name: with_directives(body, directives(binary, found[name].start))
        for name, body in functions.items()
    }
    (path := tmp_path / "f.o").write_bytes(assembled(triple, exported(mended)))
    assert not missing(path.read_bytes())
    assert f"{len(functions)} proved, 0 wrong, 0 unknown" in jitunwind("verify", path).output


def test_a_wrong_entry_is_listed_with_the_right_directives():
    source = """f: .cfi_startproc; str x30, [sp, #-16]!; .cfi_def_cfa_offset 32
        blr x0; nop; nop; nop; ldr x30, [sp], #16; ret; .cfi_endproc"""
    lines = listing(directives(read_binary(assembled(LINUX, source)), 0))
    assert [" ".join(line.split()) for line in lines] == [
        ".cfi_startproc",
        "+0x0 str x30, [sp, #-16]!",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset x30, -16",
        "+0x4 blr x0",
        "...",
        "+0x10 nop",
        "+0x14 ldr x30, [sp], #16",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore x30",
        "+0x18 ret",
        ".cfi_endproc",
    ]


@pytest.mark.parametrize(
    ("triple", "body", "cause"),
    [
        (LINUX, "nop; blr x0; ret", r"0x4: `blr x0` overwrites the return .* saved nowhere$"),
        (LINUX, "add sp, sp, #16; b elsewhere", "0x4: sp is above where it started"),
        (WINDOWS, "mov x15, x30; mov x30, #0; ret x15", "x30 is in x15"),
        (WINDOWS, "sub sp, sp, #16; b elsewhere", "continues in code that is not here"),
    ],
)
def test_a_refusal_says_why(triple, body, cause):
    binary = read_binary(assembled(triple, exported({"f": body})))
    with pytest.raises(UnwindError, match=cause):
        directives(binary, 0)


def test_there_must_be_code():
    binary = read_binary(assembled(WINDOWS, "ret"))
    for extent in (0x100, None), (0, 8), (4, 2):
        with pytest.raises(UnwindError, match="no whole function"):
            directives(binary, *extent)


@pytest.mark.parametrize("triple", [WINDOWS, LINUX, THUMB])
def test_a_compiler_leaves_nothing_missing_unless_it_is_told_to(triple):
    source = b"""
        int other(int);
        int leaf(int a) { return a * 3; }
        int tail(int a) { return other(a + 1); }
        int pick(int a, int b) {
            switch (a) { case 0: return b; case 1: return b * 9;
                case 2: return -b; case 3: return 7; }
            return 0;
        }
        int framed(int a) { return other(a) + a; }"""

    def compiled(*options):
        arguments = f"--target={triple}", "-O2", "-c", "-x", "c", *options, "-", "-o", "-"
        return llvm.run("clang-22", *arguments, source=source)

    assert not missing(compiled("-funwind-tables"))
    bare = compiled("-fno-unwind-tables", "-fno-asynchronous-unwind-tables", "-fomit-frame-pointer")
    assert list(missing(bare)) == ["framed"]
