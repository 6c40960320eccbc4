"""For how many functions of Linux libraries and JITs `analyze` finds the compiler's own frames."""

from collections import Counter, defaultdict

from tests.support import jit_corpora, judges, linux

ROW = "{:10} {:>9} {:>6} {:>9} {:>7} {:>9} {:>9}"


def corpora():
    """The ELF files of each producer."""
    files = {name: [judges.cached(f"linux-{name}.so").read_bytes()] for name in linux.LIBRARIES}
    for name, data in jit_corpora.corpora().items():
        files.setdefault(name.partition("-")[0], []).append(data)
    return files


def row(name, tally):
    total, same, refused = tally.total(), tally["same"], tally["refused"]
    shares = f"{same / total:.2%}", f"{1 - refused / total:.2%}"
    return ROW.format(name, total, same, tally["different"], refused, *shares)


def main():
    files, libraries, reasons = corpora(), Counter(), defaultdict(list)
    print(ROW.format("code", "functions", "same", "different", "refused", "same", "accepted"))
    for name in files:
        tally = Counter()
        for function in (each for data in files[name] for each in linux.functions(data)):
            outcome = linux.outcome(function)
            tally[outcome.partition(":")[0]] += 1
            if outcome != linux.SAME:
                reasons[name, outcome].append(function.address)
        print(row(name, tally), flush=True)
        if name in linux.LIBRARIES:
            libraries += tally
    print(row("libraries", libraries), end="\n\n")
    for (name, outcome), addresses in reasons.items():
        print(f"{len(addresses)} of {name}, the first at {addresses[0]:#x}, {outcome}")


if __name__ == "__main__":
    main()
