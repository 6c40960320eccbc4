"""The `.eh_frame`, as outside readers take it, against what the code does when it runs."""

import pickle
import random
import re
import subprocess
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import jitunwind as ju
from jitunwind import arm64, dwarf
from tests.support import emulate, llvm
from tests.support.build import assemble, block_of, build
from tests.support.cfi import WORD, Reader, assembly
from tests.support.generate import generate, replay
from tests.support.judges import tool

both_architectures = pytest.mark.parametrize("arch", ["arm64", "arm"])
every_state = cache(emulate.every_state)

FRAME = "stp x29, x30, [sp, #-16]! => ?; blr x1; epilog; ldp x29, x30, [sp], #16 => ?; ret"
SIGNED = "hint #27 => ?; " + FRAME.replace("ret", "hint #31 => ?; ret")
SIGNED_WITH_A = SIGNED.replace("#27", "#25").replace("#31", "#29")


def plain(listing=FRAME):
    return block_of("arm64", listing.replace(";", "\n"))


def raw_block(length, *codes, epilogs=()):
    """An ARM64 block of these code bytes. Each epilog is (offset, index of its first code)."""
    pool = b"".join(codes)
    pool += arm64.end() * (-len(pool) % 4)
    words = [length // 4 | len(epilogs) << 22 | len(pool) // 4 << 27]
    words += [offset // 4 | index << 22 for offset, index in epilogs]
    return ju.Block("arm64", 0, length, xdata=np.array(words, "<u4").tobytes() + pool)


def blocks_of(function, *, cut=False, **options):
    """With `cut`, in small fragments and with a cold part that follows the hot one."""
    if cut and function.cuts:
        rng = random.Random(function.seed)
        options["cold_at"] = rng.choice(function.cuts)
        options["max_fragment"] = max(function.longest_uncuttable, len(function.code) // 5 & ~3)
    return [block.shifted(at - block.start) for at, block in replay(function, **options)]


def check_state(reader, state):
    expected, pc = state.callers[0], state.registers["pc"]
    caller = reader.caller(state.registers, state.read)
    caller["pc"] = caller["lr"] & (1 << 48) - 2
    assert {name: caller[name] for name in expected} == expected, (state.function, state.offset)
    has_signature = caller["lr"] >> 48 != 0
    for remembers in (False, True):
        assert reader.signed(pc, remembers=remembers) == has_signature, (state.function, pc)


@both_architectures
@pytest.mark.parametrize("layout", ["compact", "coreclr"])
@pytest.mark.parametrize("cut", [False, True], ids=["whole", "cut"])
def test_the_caller_is_recovered_at_every_executed_instruction(arch, layout, cut):
    for seed in range(40):
        function = generate(arch, seed)
        blocks = blocks_of(function, cut=cut, layout=layout)
        reader = Reader(arch, dwarf.eh_frame(blocks, address=emulate.CODE))
        assert reader.ranges == [(emulate.CODE, len(function.code))]
        for state in every_state(function):
            if not state.skipped or function.in_body(state.offset):
                check_state(reader, state)


def check_run(arch, code, blocks):
    """Runs code that has one path, and checks each of its instructions."""
    reader = Reader(arch, dwarf.eh_frame(blocks, address=emulate.CODE))
    states = emulate.run(emulate.Call(replace(generate(arch, 0), code=code)))
    assert states[-1].offset >= len(code) - 4
    for state in states:
        check_state(reader, state)


@pytest.mark.parametrize(
    "listing",
    [
        """stp x29, x30, [sp, #-16]! => ?; mov x29, sp => ?
        stp x19, x20, [sp, #-32]! => ?; str d8, [sp, #16] => ?; sub sp, sp, #1024 => ?
        mov x19, #1; mov x20, #2; fmov d8, x19; epilog
        add sp, sp, #1024 => ?; ldr d8, [sp, #16] => ?; ldp x19, x20, [sp], #32 => ?
        ldp x29, x30, [sp], #16 => ?; ret""",
        """stp q8, q9, [sp, #-48]! => ?; str q15, [sp, #32] => ?
        fmov d8, x0; fmov d9, x0; fmov d15, x0; epilog
        ldr q15, [sp, #32] => ?; ldp q8, q9, [sp], #48 => ?; ret""",
    ],
    ids=["saves after the frame pointer", "q registers"],
)
def test_unusual_frames(listing):
    info, code = build("arm64", listing.replace(";", "\n"))
    check_run("arm64", code, info.allocate())


def test_a_frame_pointer_that_is_itself_saved_and_overwritten():
    code = assemble(
        "arm64",
        """stp x29, x30, [sp, #-16]!; mov x29, sp; str x29, [sp, #-16]!; mov x29, #7
        ldr x29, [sp], #16; mov sp, x29; ldp x29, x30, [sp], #16; ret""",
    )
    codes = arm64.save_reg_x("x29", 16), arm64.set_fp(), arm64.save_fplr_x(16), arm64.end()
    check_run("arm64", code, [raw_block(32, *codes, epilogs=[(16, 0)])])


def test_a_shrink_wrapped_region_adds_to_its_parents_frame():
    code = assemble(
        "arm64",
        """stp x29, x30, [sp, #-32]!; mov x30, #1
        stp x21, x22, [sp, #16]; mov x21, #2; mov x22, #3; ldp x21, x22, [sp, #16]; nop
        stp xzr, xzr, [sp, #16]; ldp x29, x30, [sp], #32; ret""",
    )
    parent, end_c = arm64.save_fplr_x(32) + arm64.end(), b"\xe5"
    blocks = [
        raw_block(8, parent),
        raw_block(20, arm64.save_regp("x21", 16), end_c, parent, epilogs=[(12, 0)]).shifted(8),
        raw_block(12, end_c, parent, epilogs=[(4, 1)]).shifted(28),
    ]
    check_run("arm64", code, blocks)


@pytest.mark.parametrize("body", [62, 63, 64, 254, 255, 256, 65534, 65535, 65536, 300_000])
def test_an_epilog_is_found_after_a_body_of_any_length(body):
    code = ju.CodeBuffer()
    info = ju.UnwindInfo("arm64", code)
    code.write(assemble("arm64", "sub sp, sp, #32"))
    info.infer_codes()
    code.write(assemble("arm64", "nop") * (body - 1))
    info.add_epilog()
    code.write(assemble("arm64", "add sp, sp, #32; ret"))
    info.infer_codes()
    info.close()
    (fde,) = Reader("arm64", dwarf.eh_frame(info.allocate(), address=0x1000)).fdes
    rows = [(row["pc"], row["cfa"].offset) for row in fde.get_decoded().table]
    assert rows == [(0x1000, 0), (0x1004, 32), (0x1004 + 4 * body, 0)]


@pytest.mark.parametrize(
    ("length", "epilogs", "depths"),
    [
        (4, [], [0]),
        (16, [(12, 0)], [0, 16, 48, 48]),
        (32, [(8, 0), (16, 0)], [0, 16, 48, 16, 0, 16, 0, 48]),
        (20, [(4, 0)], [0, 16, 16, 0, 48]),
    ],
    ids=["prolog past the end", "epilog past the end", "two epilogs", "epilog in the prolog"],
)
def test_where_scopes_overlap_the_first_holds(length, epilogs, depths):
    block = raw_block(length, arm64.alloc(32), arm64.alloc(16), arm64.end(), epilogs=epilogs)
    reader = Reader("arm64", dwarf.eh_frame([block], address=0))
    assert [reader.caller({"pc": pc, "sp": 0}, None)["sp"] for pc in range(0, length, 4)] == depths


def table_of(arch, count):
    """Generated functions at the emulator's spacing, every other one with a distant cold part."""
    table = ju.FunctionTable(arch, emulate.CODE, 2 * count * emulate.SPACING)
    starts = []
    for seed in range(count):
        function, address = generate(arch, seed), emulate.CODE + seed * emulate.SPACING
        cold_at = function.cuts[-1] if seed % 2 and function.cuts else None
        placed = replay(function, cold_at=cold_at, max_fragment=function.longest_uncuttable + 64)
        for part in {at - block.start for at, block in placed}:
            starts.append(address + (count * emulate.SPACING if part else 0))
            table.add(starts[-1], [block for at, block in placed if at - block.start == part])
    return table, sorted(starts)


@both_architectures
def test_a_table_has_one_fde_for_each_function_and_cold_part(arch):
    table, starts = table_of(arch, 40)
    frame = dwarf.eh_frame(table)
    reader = Reader(arch, frame)
    assert len(table) > len(starts) > 40
    assert [start for start, _ in reader.ranges] == starts
    assert frame.fde_offsets == tuple(fde.offset for fde in reader.fdes)
    assert not any(offset % WORD[arch] for offset in frame.fde_offsets)
    assert reader.entries[-1].offset == len(bytes(frame)) - 4
    assert bytes(frame).endswith(bytes(4))
    assert len({fde.cie.offset for fde in reader.fdes}) == {"arm64": 2, "arm": 1}[arch]
    assert bytes(dwarf.eh_frame(reversed(list(table)))) == bytes(frame)
    for seed in range(1, 40, 2):
        function = generate(arch, seed)
        cold_at, cold = function.cuts[-1], emulate.CODE + (40 + seed) * emulate.SPACING
        for state in every_state(function):
            if state.offset >= cold_at and not state.skipped:
                moved = state.registers | {"pc": cold + state.offset - cold_at}
                check_state(reader, replace(state, registers=moved))


def test_an_empty_table_is_only_the_terminator():
    frame = dwarf.eh_frame(ju.FunctionTable("arm64", 0x1000, 0x1000))
    assert (bytes(frame), frame.fde_offsets) == (bytes(4), ())


def test_blocks_with_a_gap_between_them_get_an_fde_each():
    frame = dwarf.eh_frame([plain(), plain().shifted(64)], address=np.uint64(0xFFFF_0000_1000))
    assert Reader("arm64", frame).ranges == [(0xFFFF_0000_1000, 16), (0xFFFF_0000_1040, 16)]


def three_functions(signed=SIGNED):
    table = ju.FunctionTable("arm64", 0x1000, 0x1000)
    for address, listing in {0x1000: FRAME, 0x1010: FRAME, 0x1020: signed}.items():
        table.add(address, [plain(listing)])
    return table


def test_only_functions_that_sign_name_key_b():
    fdes = Reader("arm64", dwarf.eh_frame(three_functions())).fdes
    assert [fde.cie["augmentation"] for fde in fdes] == [b"zR", b"zR", b"zRB"]


def test_a_frame_signed_with_key_a_has_the_plain_cie():
    reader = Reader("arm64", dwarf.eh_frame(three_functions(SIGNED_WITH_A)))
    assert [fde.cie["augmentation"] for fde in reader.fdes] == [b"zR"] * 3
    signed = [reader.signed(pc, remembers=False) for pc in range(0x1020, 0x1038, 4)]
    assert signed == [False, True, True, True, True, False]


@pytest.mark.parametrize("layout", ["compact", "coreclr"])
@pytest.mark.parametrize("nops", range(4))
def test_every_fragment_and_copy_of_a_block_keeps_key_a(layout, nops):
    listing = ("nop => ?;" * nops + SIGNED_WITH_A.replace("blr", "nop; blr")).replace(";", "\n")
    info, code = build("arm64", listing, layout=layout)
    info.split(max_size=4)
    blocks = [ju.Block("arm64", b.start, b.end, xdata=b.xdata) for b in info.allocate()]
    assert len(blocks) > 2
    assert ju.verify(code, blocks)
    fdes = Reader("arm64", dwarf.eh_frame(blocks, address=0x1000)).fdes
    assert {fde.cie["augmentation"] for fde in fdes} == {b"zR"}


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("infers", [True, False])
@pytest.mark.parametrize(("signing", "augmentation"), [(0xD503233F, b"zR"), (0xD503237F, b"zRB")])
def test_the_key_is_the_instructions_however_it_is_described(check, infers, signing, augmentation):
    code = ju.CodeBuffer()
    info = ju.UnwindInfo("arm64", code, check=check)
    code.write(signing.to_bytes(4, "little"))  # paciasp or pacibsp
    info.infer_codes() if infers else info.add_code(ju.arm64.pac_sign_lr())
    code.write(bytes.fromhex("fe0f1ff8"))  # str x30, [sp, #-16]!
    info.add_code(ju.arm64.save_reg_x("x30", 16))
    code.write(bytes.fromhex("00003fd6 200020d4"))  # blr x0; brk #1
    for each in (pickle.loads(pickle.dumps(info)), info):
        each.close()
        (fde,) = Reader("arm64", dwarf.eh_frame(each.allocate(), address=0x1000)).fdes
        assert fde.cie["augmentation"] == augmentation


def test_functions_share_the_personality_and_have_their_own_lsda():
    lsda = {0x1000: 0x7F00_0000_2000, 0x1020: 0x3000}
    frame = dwarf.eh_frame(three_functions(), personality=0x7F12_3456_7890, lsda=lsda)
    fdes = Reader("arm64", frame).fdes
    assert [fde.lsda_pointer for fde in fdes] == [0x7F00_0000_2000, 0, 0x3000]
    assert {fde.cie.augmentation_dict["personality"].function for fde in fdes} == {0x7F12_3456_7890}


@both_architectures
def test_one_function_in_fragments_takes_one_lsda(arch):
    blocks = blocks_of(generate(arch, 1), cut=True)
    (fde,) = Reader(arch, dwarf.eh_frame(blocks, address=0x1000, personality=0x21, lsda=0x30)).fdes
    assert len(blocks) > 1
    assert (fde.cie.augmentation_dict["personality"].function, fde.lsda_pointer) == (0x21, 0x30)


def test_sve_locals_below_the_frame_pointer_need_no_vector_length():
    codes = arm64.alloc_z(2), arm64.set_fp(), arm64.save_fplr_x(16), arm64.end()
    block = raw_block(28, *codes, epilogs=[(16, 2)])
    (fde,) = Reader("arm64", dwarf.eh_frame([block], address=0x1000)).fdes
    rows = [(row["pc"], row["cfa"].reg, row["cfa"].offset) for row in fde.get_decoded().table]
    assert [row[0] - 0x1000 for row in rows] == [0, 4, 8, 20, 24]
    assert [row[1:] for row in rows] == [(31, 0), (31, 16), (29, 16), (31, 16), (31, 0)]


LEAF = raw_block(16, arm64.end())
THUMB = ju.Block("arm", 0, 4, xdata=bytes.fromhex("02000010 ffffffff"))
AT = {"address": 0x1000}


@pytest.mark.parametrize(
    ("blocks", "options", "message"),
    [
        (LEAF, AT, "needs rules, blocks, a table or entries, not Block"),
        (b"code", AT, "needs blocks or entries, not int"),
        ([], AT, "function at 0x1000: it has no blocks"),
        ([LEAF], {}, "blocks need the address"),
        ([ju.Entry(0x1000, LEAF, None, 0)], AT, "leave out `address`"),
        ([LEAF], {"address": "0x1000"}, "address must be an integer"),
        ([LEAF], {"address": 0x1002}, "multiple of 4"),
        ([THUMB], {"address": 0x1001}, "without the Thumb bit"),
        ([LEAF], {"address": -16}, "does not fit"),
        ([THUMB], {"address": 1 << 32}, "does not fit"),
        ([LEAF, LEAF], AT, "block at 0x1000 overlaps the one that ends at 0x1010"),
        ([LEAF, THUMB.shifted(16)], AT, "offset 0x10: the block is for arm"),
        ([replace(LEAF, end=8)], AT, "spans 8 bytes, but its record says 16"),
        ([raw_block(0, arm64.end())], AT, "the block is empty"),
        ([replace(LEAF, xdata=b"\x04")], AT, "function at 0x1000: offset 0x0: bad xdata"),
        ([raw_block(16, arm64.end(), epilogs=[(12, 0), (4, 0)])], AT, "at 0x4 is out of order"),
        ([LEAF], AT | {"lsda": 8}, "needs a personality"),
        ([LEAF], AT | {"personality": 0}, "personality must be a nonzero 64-bit address"),
        ([], {"personality": "main"}, "personality must be an integer"),
        ([THUMB], AT | {"personality": 1, "lsda": 1 << 32}, "lsda must be a nonzero 32-bit"),
        ([LEAF], AT | {"personality": 8, "lsda": {0x1004: 8}}, "0x1004, but no function starts"),
        ([LEAF, LEAF.shifted(32)], AT | {"personality": 8, "lsda": 8}, "cannot serve 2 FDEs"),
        ([raw_block(16, arm64.machine_frame())], AT, "no rule for the code machine_frame (e9)"),
        ([raw_block(16, arm64.alloc_z(1))], AT, "takes the SVE vector length"),
        ([raw_block(16, arm64.pac_sign_lr(), arm64.alloc(16))], AT, "sign it first"),
    ],
)
def test_what_cannot_be_said_is_refused(blocks, options, message):
    with pytest.raises(ju.UnwindError, match=re.escape(message)):
        dwarf.eh_frame(blocks, **options)


@pytest.mark.judge
@both_architectures
def test_llvm_reads_it_without_complaint(arch, tmp_path):
    table, starts = table_of(arch, 100)
    frame = dwarf.eh_frame(table, personality=0x5001, lsda={starts[0]: 0x6000})
    triple = {"arm64": "aarch64-linux-gnu", "arm": "thumbv7-linux-gnueabihf"}[arch]
    options = [f"-triple={triple}", "-filetype=obj", "-o", tmp_path / "frames.o"]
    llvm.run("llvm-mc-22", *options, source=assembly(frame).encode())
    command = [tool("llvm-dwarfdump-22"), "--eh-frame", tmp_path / "frames.o"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert not re.search("error|warning|fail|unknown|invalid", done.stdout, re.IGNORECASE)
    fdes = re.findall(r"(?m)^(\w+) .* FDE cie=\w+ pc=(\w+)", done.stdout)
    found = [(int(offset, 16), int(start, 16)) for offset, start in fdes]
    assert found == list(zip(frame.fde_offsets, starts, strict=True))
    assert re.search(r"Personality Address: 0*5001\n", done.stdout)
    assert re.search(r"LSDA Address: 0*6000\n", done.stdout)
