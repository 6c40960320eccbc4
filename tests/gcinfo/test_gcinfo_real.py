"""RyuJIT's GC info, judged by the machine code that it describes."""

import json
import struct
from collections import Counter
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import capstone
import pefile
import pytest

from jitunwind import UnwindError
from jitunwind.gcinfo import GcDump, GcInfo
from tests.support import binaries, judges, ready_to_run
from tests.support.cli import jitunwind
from tests.support.effort import THOROUGH

pytestmark = pytest.mark.judge


class Image(NamedTuple):
    name: str
    step: int  # between the methods that are tested
    methods: int
    interruptible: int
    safepoints: int


NATIVE_AOT = Image("ryujit", 1 if THOROUGH else 12, 20_638, 3_656, 43_765)
READY_TO_RUN = Image("readytorun", 1, 712, 274, 1_691)


@pytest.fixture(params=[NATIVE_AOT, READY_TO_RUN], ids=lambda image: image.name)
def image(request):
    return request.param


class Method(NamedTuple):
    rva: int
    code: bytes  # with its funclets
    blob: bytes  # up to the next record

    @property
    def gc(self):
        return decoded(self.blob)


decoded = cache(GcInfo.decode)


def methods(image):
    return all_methods(image)[:: image.step]


@cache
def all_methods(image):
    pe = pefile.PE(judges.cached(f"{image.name}.dll"), fast_load=True)
    memory = pe.get_memory_mapped_image()
    directory = pe.OPTIONAL_HEADER.DATA_DIRECTORY[3]
    words = dict(struct.iter_unpack("<II", memory[directory.VirtualAddress :][: directory.Size]))
    records = sorted(word for word in set(words.values()) if not word & 3)
    next_record = dict(pairwise([*records, len(memory)]))
    found = []
    for function in binaries.functions(image.name):
        word = words[function.rva]
        blob = memory[word + len(function.xdata) : next_record[word]]
        if image is NATIVE_AOT:
            flags = blob[0]
            is_funclet, blob = (
                flags & 3,
                blob[1 + 4 * bool(flags & 0x10) + 4 * bool(flags & 0x04) :],
            )
        else:
            is_funclet = function.rva in ready_to_run.funclets()
        if is_funclet:
            rva, code, _ = found[-1]
            assert rva + len(code) == function.rva
            found[-1] = found[-1]._replace(code=code + function.code)
        else:
            found.append(Method(function.rva, function.code, blob))
    return found


def safe_offsets(gc):
    return [*gc.safepoints, *(at for span in gc.interruptible for at in range(*span, 4))]


def word_at(code, offset):
    return int.from_bytes(code[offset : offset + 4], "little")


def is_call(word):
    return word >> 26 == 0b100101 or word & 0xFFFFFC1F == 0xD63F0000  # bl or blr


def assert_about(count, in_all, step):
    assert count == (in_all if step == 1 else pytest.approx(in_all / step, rel=0.25))


def test_every_method_decodes_within_its_record_and_has_its_length(image):
    assert len(all_methods(image)) == image.methods
    interruptible = sum(bool(method.gc.interruptible) for method in methods(image))
    assert_about(interruptible, image.interruptible, image.step)
    assert [m.rva for m in methods(image) if m.gc.code_length != len(m.code)] == []


def test_every_safepoint_follows_a_call(image):
    calls = [is_call(word_at(m.code, at - 4)) for m in methods(image) for at in m.gc.safepoints]
    assert all(calls)
    assert_about(len(calls), image.safepoints, image.step)


def size_of(blob):
    """The least that a blob can be cut to."""
    for size in reversed(range(len(blob))):
        try:
            GcInfo.decode(blob[:size])
        except UnwindError:
            return size + 1
    raise AssertionError("an empty blob decodes")


def test_encoding_keeps_the_liveness_and_takes_no_more_room(image):
    ours = theirs = 0
    dump = GcDump(max_bytes=0, output=lambda line: None)
    for method in methods(image):
        gc, blob = method.gc, method.gc.encode()
        ours += len(blob)
        if method.blob.startswith(blob):  # the same bytes can only say the same
            theirs += len(blob)
            continue
        theirs += dump.header(method.blob) + dump.table(method.blob)
        assert_same(gc, GcInfo.decode(blob))
    assert ours <= theirs


def assert_same(gc, again):
    for name in ("code_length", "header", "safepoints", "interruptible"):
        assert getattr(again, name) == getattr(gc, name)
    offsets = safe_offsets(gc)
    assert list(map(again.live_at, offsets)) == list(map(gc.live_at, offsets))


@pytest.mark.parametrize("version", [2, 3])
def test_older_versions_hold_the_same(version):
    for method in all_methods(NATIVE_AOT)[version::100]:
        assert_same(method.gc, GcInfo.decode(method.gc.encode(version=version), version=version))


def test_the_dump_counts_the_bytes_that_decoding_needs():
    dump = GcDump(output=lambda line: None)
    for method in all_methods(NATIVE_AOT)[::100]:
        assert dump.header(method.blob) + dump.table(method.blob) == size_of(method.blob)


def branch_targets(code):
    """Those of direct branches, and what follows an instruction that does not fall through."""
    for index, (word,) in enumerate(struct.iter_unpack("<I", code)):
        if word >> 26 == 0b000101:  # b
            yield 4 * (index + 1)
            distance, bits = word, 26
        elif word >> 24 == 0x54 or word >> 25 & 0x3F == 0b011010:  # b.cond, cbz and cbnz
            distance, bits = word >> 5, 19
        elif word >> 25 & 0x3F == 0b011011:  # tbz and tbnz
            distance, bits = word >> 5, 14
        else:
            if word & 0xFFBFFC1F == 0xD61F0000 or word >> 21 == 0x6A1:  # br, ret and brk
                yield 4 * (index + 1)
            continue
        sign = 1 << bits - 1
        yield 4 * (index + (distance & sign - 1) - (distance & sign))


DISASSEMBLER = capstone.Cs(getattr(capstone, "CS_ARCH_ARM64", 1), capstone.CS_MODE_ARM)
DISASSEMBLER.detail = True


@cache
def written_by(word):
    if is_call(word):
        return {"x0", "x1"}
    for instruction in DISASSEMBLER.disasm(word.to_bytes(4, "little"), 0):
        names = map(instruction.reg_name, instruction.regs_access()[1])
        return {{"fp": "x29", "lr": "x30"}.get(name, name.replace("w", "x")) for name in names}
    return set()


def births(method):
    """Each register that comes alive in interruptible code, and where."""
    for span in method.gc.interruptible:
        offsets = range(*span, 4)
        live = [{s.base for s in method.gc.live_at(at) if s.offset is None} for at in offsets]
        for offset, (before, after) in zip(offsets[1:], pairwise(live), strict=True):
            yield from ((register, offset) for register in after - before)


def restates_liveness(word):
    """RyuJIT reports some registers only at a later call or conditional branch."""
    return is_call(word) or word >> 24 == 0x54 or word >> 26 & 0x1F == 0b01101


def explanations(some_methods):
    reasons, if_shifted = Counter(), Counter()
    for method in some_methods:
        targets = set(branch_targets(method.code)) if method.gc.interruptible else ()
        for register, offset in births(method):
            for counter, at in [(reasons, offset), (if_shifted, offset + 4)]:
                word = word_at(method.code, at - 4)
                if register in written_by(word):
                    counter["written"] += 1
                elif at in targets:
                    counter["target"] += 1
                else:
                    counter["late" if restates_liveness(word) else "none"] += 1
    return reasons, if_shifted


def test_a_register_comes_alive_after_a_write_or_where_control_flow_meets(image):
    reasons, if_shifted = explanations(methods(image))
    assert reasons["written"] > 0.9 * reasons.total() > 2.5 * len(methods(image))
    assert reasons["late"] < 0.01 * reasons.total()
    assert reasons["none"] <= 2  # NativeAOT's x21 at 0x490994 and 0x4db6e8, also late
    # The rule would notice a decoder that was one instruction out.
    assert if_shifted["none"] > if_shifted.total() / 2


def test_the_command_tells_methods_from_funclets_and_native_code():
    lengths = {function.rva: len(function.code) for function in binaries.functions("ryujit")}
    every = all_methods(NATIVE_AOT)
    with_funclet = next(m for m in every if len(m.code) > lengths[m.rva])
    funclet = with_funclet.rva + lengths[with_funclet.rva]
    wanted = [every[0].rva, with_funclet.rva, funclet, every[-1].rva, 0x5B9430, 0x610000]
    options = [f"--address={address}" for address in wanted]
    result = jitunwind("dump", judges.cached("ryujit.dll"), "--gc", "--json", *options)
    output = json.loads(result.output)
    assert (result.status, output["runtime"], output["gc_version"]) == (0, "NativeAOT 16.0", 4)
    found = [entry["gc"] for entry in output["entries"]]
    assert [gc["kind"] for gc in found] == ["method", "method", "funclet", "method", *["other"] * 2]
    assert with_funclet.blob.startswith(bytes.fromhex(found[1]["data"]))
    assert found[1]["code_length"] == len(with_funclet.code)
