"""Functions in JSON, as `verify` and `dump` read them."""

import json
import random
from copy import deepcopy

import pytest

import jitunwind as ju
from jitunwind._binaries.detect import is_json
from jitunwind._binaries.functions import read_functions
from jitunwind._cli.verdicts import reports_on
from jitunwind._verify import verify_table
from jitunwind._verify.entries import Table
from tests.support.inputs import ROOT

# stp x29, x30, [sp, #-16]!; blr x0; ldp x29, x30, [sp], #16; ret
CODE = "fd7bbfa9 00003fd6 fd7bc1a8 c0035fd6"
BLOCK = {"start": 0, "end": 16, "xdata": "04002008 81e4e3e3"}
# Its FDE counts from itself, to 0x1000 bytes before the section.
EH_FRAME = (
    "10000000 00000000 017a5200 047c1e01 1b0c1f00"
    "1c000000 18000000 e4efffff 10000000 00 41 0e10 9e02 9d04 42 0e00 dedd 000000"
)
FUNCTION = {"name": "f", "code": CODE, "blocks": [BLOCK], "eh_frame": EH_FRAME}


def released(arch):
    """What `encode --json` printed at the release, commit 3c2279f. These files are frozen."""
    return (ROOT / f"tests/released/encode-{arch}.json").read_bytes()


def file_of(**changes):
    return json.dumps({"arch": "arm64", "functions": [FUNCTION | changes]}).encode()


def verdicts(binary):
    reports = verify_table(Table(binary.program, binary.blocks))
    return {report.verdict for report in reports.values()}


@pytest.mark.parametrize("is_told", [False, True])
@pytest.mark.parametrize("arch", ["arm64", "arm"])
def test_version_1_opens_whole(arch, is_told):
    functions = json.loads(released(arch))["functions"]
    binaries = read_functions(released(arch), arch if is_told else None)
    for function, binary in zip(functions, binaries, strict=True):
        at = function["offset"]
        assert binary.program.arch.name == arch
        assert binary.program.read(at, 1 << 20).hex() == function["code"]
        assert [*binary.program.relocated] == [at + it["offset"] for it in function["relocations"]]
        assert function["blocks"] == [
            {"start": b.start - at, "end": b.end - at, "xdata": b.xdata and b.xdata.hex()}
            | {"packed": b.packed}
            for b in binary.blocks
        ]
        first = binary.entries[0]
        assert (first.name, first.place.section) == (function["name"], function["section"])
        assert first.handler_name == (function["handler"] or {}).get("symbol")
        assert verdicts(binary) == {"proved"}


@pytest.mark.parametrize(
    "where", [{}, {"address": "0xffff00001000", "eh_frame_address": 0xFFFF00002000}]
)
def test_blocks_and_an_eh_frame_each_give_a_binary(where):
    windows, dwarf = read_functions(file_of(**where))
    assert (windows.has_cfi, dwarf.has_cfi, verdicts(windows)) == (False, True, {"proved"})
    (entry,), start = dwarf.entries, int(where.get("address", "0"), 0)
    assert (entry.start, entry.end, entry.problem) == (start, start + 16, None)
    assert entry.fde.rules.at(4) == ju.Rule(("sp", 16), {"x29": -16, "x30": -8})


def test_an_fde_is_checked_with_the_options_of_its_function():
    code = bytes.fromhex(CODE.replace("00003fd6", "130080d2"))  # mov x19, #0
    for preserved, verdict in (None, "wrong"), ([], "proved"):
        _, dwarf = read_functions(file_of(code=code.hex(), preserved=preserved))
        assert ju.verify(code, dwarf.entries[0].fde.rules).verdict == verdict


def test_blocks_are_checked_with_the_convention_of_their_function():
    code = CODE.replace("00003fd6", "130080d2")  # mov x19, #0
    for preserved, verdict in (None, "wrong"), (["x19"], "wrong"), (["x20"], "proved"):
        windows, _ = read_functions(file_of(code=code, preserved=preserved))
        assert [report.verdict for report in reports_on(windows, windows.entries)] == [verdict]


def test_data_after_the_code_needs_no_entry():
    for binary in read_functions(file_of(code=CODE + "00000094")):
        assert [entry.problem for entry in binary.entries] == [None]


def test_a_function_without_unwind_info_is_still_listed():
    (binary,) = read_functions(file_of(blocks=None, eh_frame=None, address=64.0))
    assert (binary.entries, binary.functions, binary.code) == ([], {64: 16}, [range(64, 80)])


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"blocks": [BLOCK | {"xdata": "0400"}]}, "bad xdata"),
        ({"blocks": [BLOCK | {"start": 4, "end": 20}]}, "the code has 16 bytes"),
        ({"address": 0x5000}, "it runs from offset"),
        ({"eh_frame": EH_FRAME + EH_FRAME.replace("e4ef", "b0ef")}, "overlaps"),
        ({"eh_frame": EH_FRAME.replace("ffff 10", "ffff 08")}, "no entry covers `ldp"),
        ({"blocks": [{"start": 12, "end": 16, "packed": 5}]}, "no entry covers `stp"),
        ({"eh_frame": EH_FRAME[:-6]}, ""),
    ],
)
def test_bad_unwind_info_is_a_problem_of_its_entry(changes, problem):
    entries = [entry for binary in read_functions(file_of(**changes)) for entry in binary.entries]
    (bad,) = (entry for entry in entries if entry.problem)
    assert (problem in bad.problem, bad.name) == (True, "f")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "the file is empty"),
        (file_of()[:-2], "cut off"),
        (file_of()[:70], "cut off"),
        (file_of()[:-2] + b",]}", "this is not JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"proved": 1}', 'no "functions"'),
        (b'{"functions": []}', "is empty"),
        (b'{"functions": [], "functions": []}', 'the key "functions" twice'),
        (b'{"functions": [{"code": "c0035fd6"}]}', "names no architecture"),
        (file_of(code=None), r'functions\[0\] \("f"\): code is missing'),
        (file_of(code="0xd65f03c0"), "two hex digits each"),
        (file_of(code="c003"), "not a whole"),
        (file_of(address=2.0**60), "must be an integer"),
        (file_of(address=2), "cannot lie at 0x2"),
        (file_of(ehFrame=""), 'is "eh_frame" meant'),
        (file_of(blocks=[BLOCK | {"packed": 1}]), r"blocks\[0\]: .* not both"),
        (file_of(helper_calls={"0": 16}), "offset 0x0: helper_calls names this"),
        (file_of(blocks=[BLOCK | {"xdata": ""}]), "either xdata or packed"),
        (file_of(parent={"caller_sp": ["r0", 0]}), "parent names 'r0'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused(data, cause):
    with pytest.raises(ju.UnwindError, match=cause):
        read_functions(data)


def test_the_file_and_the_flag_must_agree():
    with pytest.raises(ju.UnwindError, match="is for arm64, but --arch says thumb"):
        read_functions(file_of(), "thumb")


def test_a_file_over_the_limit_is_refused():
    with pytest.raises(ju.UnwindError, match="larger than 64 MiB"):
        read_functions(file_of() + b" " * (64 << 20))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_shells_save_it(encoding):
    data = f"\r\n{file_of(name='NAME').decode()}\r\n".replace("NAME", "größe").encode(encoding)
    assert is_json(data)
    assert read_functions(data)[0].entries[0].name == "größe"


def slots(value):
    """Each container, with each of its keys."""
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


def test_mutants_are_read_or_refused():
    chance, accepted = random.Random(1), 0
    rule = {"caller_sp": [["sp", 0], 16], "saved": {"x30": -8, "x19": "x9"}, "key": "A", "depth": 0}
    options = {"entries": {"4": rule}, "jumps": {"4": [8]}, "helper_calls": {"4": 0}}
    seeds = [released("arm64"), released("arm"), file_of(preserved=["x19"], parent=rule, **options)]
    odd = [None, True, -4, 0, 3, 1.5, 1 << 63, 1 << 70, "", "é", "0x10", [], [[]], {}, {"0": 0}]
    for _ in range(1000):
        document = json.loads(chance.choice(seeds))
        container, key = chance.choice([*slots(document)])
        if isinstance(old := container[key], str) and len(old) > 12 and chance.random() < 0.8:
            at = chance.randrange(len(old))
            container[key] = old[:at] + chance.choice("0123456789abcdef") + old[at + 1 :]
        else:
            container[key] = deepcopy(chance.choice(odd))
        try:
            binaries = read_functions(json.dumps(document).encode())
        except ju.UnwindError:
            continue
        accepted += 1
        for binary in binaries:
            for entry in binary.entries:
                assert entry.problem or entry.fde or binary.blocks[entry.index] is entry.block
    assert 100 < accepted < 900
