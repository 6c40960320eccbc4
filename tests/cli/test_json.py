"""Functions in JSON through `encode`, `verify` and `dump`."""

import json

import pytest

import jitunwind as ju
from jitunwind import dwarf
from tests.support import cli
from tests.support.inputs import EXAMPLES, ROOT

PUSH, POP, CALL, RET = "fd7bbfa9", "fd7bc1a8", "00003fd6", "c0035fd6"
FRAME = {"caller_sp": ["sp", 16], "saved": {"x29": -16, "x30": -8}}
FRAME_RULE = ju.Rule(("sp", 16), {"x29": -16, "x30": -8})
LEAF = ju.Rule(("sp", 0))


@pytest.fixture
def saved(tmp_path):
    def save(*functions):
        path = tmp_path / "functions.json"
        path.write_text(json.dumps({"arch": "arm64", "functions": functions}))
        return path

    return save


def verified(path):
    result = cli.jitunwind("verify", path, "--json")
    return result.status, json.loads(result.output)


@pytest.mark.parametrize("arch", EXAMPLES)
def test_what_the_release_printed_goes_through_every_command(arch):
    path = ROOT / f"tests/released/encode-{arch}.json"
    functions = json.loads(path.read_text())["functions"]
    status, report = verified(path)
    assert (status, report["proved"]) == (0, sum(len(each["blocks"]) for each in functions))
    listing = cli.jitunwind("dump", path).output
    assert all(each["name"] in listing for each in functions)
    for old, new in zip(functions, cli.encode(path, arch), strict=True):
        assert all(new[key] == old[key] for key in old if key != "blocks")


@pytest.mark.parametrize("arch", EXAMPLES)
def test_both_formats_of_an_assembly_file_are_proved(tmp_path, arch):
    result = cli.jitunwind("encode", EXAMPLES[arch], "--arch", arch, "--format", "both", "--json")
    (path := tmp_path / "out.json").write_text(result.output)
    status, report = verified(path)
    assert (status, report["proved"], report["unknown"]) == (0, 2, [])


@pytest.mark.parametrize(
    ("code", "options", "offset", "rule"),
    [
        (CALL + POP + RET, {"parent": FRAME}, 0, FRAME_RULE),
        (RET + POP + RET, {"entries": {"4": FRAME}}, 4, FRAME_RULE),
        ("130080d2" + RET, {"preserved": []}, 4, LEAF),
        (CALL + "00000014", {"outermost": True}, 0, ju.Rule(("sp", 0), {"x30": None})),
        (
            PUSH + CALL + "ff430091" + POP + RET,
            {"helper_calls": {"0x4": -16}},
            8,
            ju.Rule(("sp", 32), FRAME_RULE.saved),
        ),
        (PUSH + "00001fd6" + POP + RET, {"jumps": {"4": [8]}}, 8, FRAME_RULE),
    ],
)
def test_options_reach_the_analysis_and_then_the_verifier(saved, code, options, offset, rule):
    given = {"code": code, "address": "0xffff00001000", **options}
    (function,) = cli.encode(saved(given), "arm64", "--format", "eh_frame")
    (fde,) = dwarf.read_eh_frame("arm64", bytes.fromhex(function["eh_frame"]))
    assert (fde.address, fde.rules.at(offset)) == (0xFFFF00001000, rule)
    status, report = verified(saved(function))
    assert (status, report["proved"]) == (0, 1)


def test_a_function_without_unwind_info_is_missing_unless_it_is_a_leaf(saved):
    status, report = verified(saved({"code": RET}, {"name": "f", "code": PUSH + CALL + POP + RET}))
    assert (status, [each["name"] for each in report["missing"]]) == (1, ["f"])


def test_a_refusal_names_the_function_the_offset_and_the_option(saved):
    path = saved({"code": RET}, {"name": "\x1b[2J", "code": CALL + POP + RET})
    result = cli.jitunwind("encode", path)
    assert (result.status, result.output) == (1, "")
    assert result.errors.startswith(f'{path}: functions[1] ("\\u001b[2J"): offset 0x0: `blr x0`')
    assert "`parent`" in result.errors


@pytest.mark.parametrize("flag", ["--annotate", "--helper=f=16"])
def test_flags_for_assembly_are_refused(saved, flag):
    assert cli.jitunwind("encode", saved({"code": RET}), flag).status == 2
