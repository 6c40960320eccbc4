"""For how many real functions `infer` finds the producer's rule at every instruction."""

from collections import Counter

from tests.support import binaries

ROW = "{:8} {:>9} {:>10} {:>9} {:>7} {:>7}"


def outcome(function):
    result = binaries.inferred(function)
    return "refused" if result is None else "equivalent" if result[1] is None else "different"


def main():
    print(ROW.format("producer", "functions", "equivalent", "different", "refused", "share"))
    for producer in binaries.PRODUCERS:
        tally = Counter(outcome(f) for f in binaries.functions(producer) if f.unwind.is_whole)
        counts = [tally[kind] for kind in ("equivalent", "different", "refused")]
        print(ROW.format(producer, tally.total(), *counts, f"{counts[0] / tally.total():.2%}"))


if __name__ == "__main__":
    main()
