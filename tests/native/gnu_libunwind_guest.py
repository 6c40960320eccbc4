"""Runs in an ARM64 Python, and prints as JSON what GNU libunwind made of JIT frames."""

import json
import sys

from examples.native import Runtime
from jitunwind import host
from tests.native.guest import Jit, JitProbe

CHAIN = ["all", "frameless", "alloca", "split", "cold"]


def main(path):
    jit = Jit()
    probe, table = JitProbe(path, jit), jit.table(CHAIN)

    def backtrace():
        pcs = probe.run(CHAIN, "take_gnu_backtrace")[2]
        return [at.owner if (at := probe.names.lookup(pc)) else Runtime().name(pc) for pc in pcs]

    seen = {"before": backtrace()}
    with host.register(table) as registration:
        seen["registered"] = backtrace()
        table.remove(jit.functions["alloca"][0])
        registration.update()
        seen["without alloca"] = backtrace()
        jit.add(table, "alloca")
        registration.update()
        seen["with alloca again"] = backtrace()
    seen["after"] = backtrace()
    print(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1])
