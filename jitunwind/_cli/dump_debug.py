"""`jitunwind dump` for the files that hold debug info, and no unwind info."""

import argparse
from collections.abc import Iterable

from jitunwind._cli import console, dump_dxil, dump_roslyn, selection
from jitunwind._errors import UnwindError
from jitunwind.debug import dxil, roslyn
from jitunwind.debug._pdb import Pdb, is_pdb


def run(data: bytes, options: argparse.Namespace) -> int:
    lines: Iterable[str]
    needs_code = options.name or options.address or options.gc or options.gc_version
    with selection.as_a_whole(options):
        if needs_code or options.at is not None:
            raise UnwindError(
                "--name, --address, --at and --gc do not apply to DXIL or Roslyn's info"
            )
        if is_pdb(data) and not Pdb(data).take_shader():
            lines, bad = dump_roslyn.of_methods(roslyn.read_pdb(data), as_json=options.json)
        elif data.startswith(b"\4"):
            lines, bad = dump_roslyn.of_blob(data, as_json=options.json), 0
        else:
            printer = dump_dxil.as_json if options.json else dump_dxil.as_text
            lines, bad = printer(dxil.read(data)), 0
    console.show(lines)
    return 1 if bad else 0
