"""`jitunwind dump --gc`, on images that the tests write."""

import json

import pytest

from tests.support import files
from tests.support.cli import jitunwind
from tests.support.gc_blobs import U, blob, native_aot, ready_to_run, small_blob

METHOD, FUNCLET, NATIVE = b"\0" + small_blob(), b"\1", b""


@pytest.fixture
def dump(tmp_path):
    def run(image, *options):
        (tmp_path / "a.dll").write_bytes(image)
        return jitunwind("dump", tmp_path / "a.dll", *options)

    return run


def found(result):
    return [entry["gc"] for entry in json.loads(result.output)["entries"]]


def test_native_aot_has_methods_funclets_and_native_code(dump):
    with_two_words = b"\x14" + b"\xff" * 8 + small_blob(2)
    image = native_aot([NATIVE, with_two_words, FUNCLET, METHOD, NATIVE, b"\0\xff\xff\xff"])
    result = dump(image, "--gc", "--json")
    kinds = [gc["kind"] for gc in found(result)]
    assert (result.status, kinds) == (0, ["other", "method", "funclet", "method", "other", "other"])
    method = found(result)[1]
    assert method.pop("header")["frame_register"] == "x29"
    assert method == {
        "kind": "method",
        "address": files.XDATA + 20 + 8 + 8 + 9,
        "problem": None,
        "data": small_blob(2).hex(),
        "code_length": 40,
        "tracked": [
            {"base": "x19", "offset": None, "interior": False, "pinned": False, "lifetimes": []}
        ],
        "untracked": [],
        "safepoints": [{"offset": 12, "live": [0]}],
        "interruptible": [],
    }


@pytest.mark.parametrize("composite", [False, True])
def test_ready_to_run_as_text(dump, composite):
    result = dump(ready_to_run([small_blob(2), b""], composite=composite), "--gc")
    lines = [" ".join(line.split()) for line in result.output.splitlines()]
    assert lines[0] == "ARM64 image, 2 entries; ReadyToRun 16.0, GC info version 4"
    assert f"GC info at {files.XDATA + 80 + 12:#x}, 5 bytes" in lines
    assert any(line.endswith(" 0x000c safepoint: x19") for line in lines)
    assert (result.status, lines[-1]) == (0, "no GC info: a funclet shares its method's")


def test_lifetimes_are_code_offsets(dump):
    ranges = U(2, 1), U(1, 6), U(0, 6), U(1, 6), U(1, 6)  # 4 to 8, and 12 to 20
    chunk = U(1, 3), "1|0 1 1  1 100000 1 010000 0"  # dead from the second instruction to the third
    slots = "1", U(1, 3), "0", U(0, 3), "00"
    data = blob("1 0000000000", U(5, 8), U(0, 3), U(0, 3), *ranges, *slots, *chunk)
    (gc,) = found(dump(ready_to_run([data]), "--gc", "--json"))
    assert gc["interruptible"] == [[4, 8], [12, 20]]
    assert gc["tracked"][0]["lifetimes"] == [[4, 8], [16, 20]]


@pytest.mark.parametrize("make", [ready_to_run, native_aot])
@pytest.mark.parametrize(
    ("header", "version"),
    [
        ((9, 2), 2),
        ((9, 3), 3),
        ((10, 1), 3),
        ((11, 0), 4),
        ((20, 0), 4),
        ((21, 0), 5),
        ((26, 0), 5),
    ],
)
def test_the_version_comes_from_the_header(dump, make, header, version):
    flags = b"\0" if make is native_aot else b""
    result = dump(make([flags + small_blob(version=version)], header), "--gc", "--json")
    assert json.loads(result.output)["gc_version"] == version
    assert found(result)[0]["safepoints"] == [{"offset": 12, "live": [0]}]


def test_an_unknown_version_needs_the_flag(dump):
    image = ready_to_run([small_blob()], (99, 0))
    refused = dump(image, "--gc")
    assert (refused.status, refused.output) == (2, "")
    assert "ReadyToRun 99.0 is not known: pass --gc-version" in refused.errors
    for version in (4, 5):
        assert found(dump(image, f"--gc-version={version}", "--json"))[0]["code_length"] == 20


@pytest.mark.parametrize(
    ("bad", "message"),
    [(small_blob()[:3], "cut short"), (small_blob(7), "code length is 0x8c, but the method")],
)
def test_a_bad_blob_does_not_stop_the_rest(dump, bad, message):
    image = native_aot([METHOD, b"\0" + bad, METHOD])
    first, second, third = found(dump(image, "--gc", "--json"))
    assert first["problem"] is third["problem"] is None
    assert message in second["problem"]
    result = dump(image, "--gc")
    assert (result.status, result.output.count("bad GC info at")) == (1, 1)
    assert result.output.startswith("ARM64 image, 3 entries, 1 bad;")


def test_a_bad_entry_is_not_searched_for_gc_info(dump):
    image = native_aot([METHOD]).replace(files.FUNCTION_XDATA, b"\xff" * 8)
    result = dump(image, "--gc", "--json")
    assert (result.status, found(result)) == (1, [None])


def test_one_blob_cannot_be_shown_without_end(dump):
    far = ["10" + U((1 << 25) + n, 6) + "10" for n in range(700)]
    slots = "0 1", U(0, 2), U(len(far), 1), *far
    record = files.FUNCTION_XDATA_WITH_HANDLER + blob("0 0", U(5, 8), U(0, 3), *slots)
    xdata = b"RTR\0\x10\0\0\0" + record
    table = files.pdata(*((files.TEXT + 20 * n, files.XDATA + 8) for n in range(100)))
    image = files.image(files.FUNCTION * 100, xdata, table, exports={b"RTR_HEADER": files.XDATA})
    result = dump(image, "--gc")
    assert result.status == 1
    assert "far more than a file of this size" in result.output.splitlines()[-1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (files.three_functions, "not a NativeAOT or ReadyToRun image"),
        (files.two_functions, "not a NativeAOT or ReadyToRun image"),
        (files.thumb_image, "only for ARM64"),
    ],
)
def test_other_files_are_refused(dump, make, message):
    result = dump(make(), "--gc")
    assert (result.status, result.output) == (2, "")
    assert message in result.errors
