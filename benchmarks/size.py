"""Prints the .xdata bytes of real functions, as their compilers and as jitunwind encode them.

Run .ci/fetch-judges first, then `python -m benchmarks.size` in the checkout. Only whole functions
without a handler count, and each pays for its own .xdata: nothing is shared between functions.
"""

from tests.support import binaries

ROW = "{:<8} {:>9} {:>9} {:>9} {:>9} {:>6} {:>11} {:>10}"


def measure(producer):
    functions = binaries.plain_functions(producer)
    # The tests replay these with the check on. It does not change the bytes.
    coreclr = [binaries.replay(f, layout="coreclr", check=False) for f in functions]
    compact = [binaries.replay(f, layout="compact", check=False) for f in functions]
    original = sum(f.unwind.size for f in functions)
    return (
        len(functions),
        original,
        xdata_bytes(coreclr),
        xdata_bytes(compact),
        f"{xdata_bytes(compact) / original:.3f}",
        sum(f.packed is not None for f in functions),
        sum(block.packed is not None for block in compact),
    )


def xdata_bytes(blocks):
    return sum(len(block.xdata or b"") for block in blocks)


def main():
    sizes = ["original", "coreclr", "compact", "ratio"]
    print(ROW.format("producer", "functions", *sizes, "were packed", "are packed"))
    for producer in binaries.PRODUCERS:
        print(ROW.format(producer, *measure(producer)))


if __name__ == "__main__":
    main()
