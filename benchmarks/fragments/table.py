"""Prints the figures as text."""

from benchmarks.fragments.sweeps import GROWTH, KB, MB, TARGET

CASE = "{:<5} {:>7} {:>7} {:>8} {:>6} {:>4}"
OURS = " | {:>6} {:>8} {:>8} {:>8} {:>8} {:>7} {:>6}"
LLVM = " | {:>6} {:>8} {:>7} {:>7}"
RATIOS = "{:<5} {:>17} {:>15} {:>6} {:>6} {:>6}  {}"


def amount(size):
    unit, name = (MB, "MB") if size >= MB else (KB, "KB") if size >= KB else (1, "B")
    return f"{size / unit:.3g} {name}"


def print_sweep(name, rows):
    case = CASE.format("arch", "size", "epilogs", "distinct", "limit", "cold")
    ours = OURS.format("frags", "bytes", "overhead", "ms", "split ms", "peak MB", "verify")
    print(f"\n{name:<{len(case)}}{' | jitunwind':<{len(ours)}} | llvm-mc")
    print(case + ours + LLVM.format("frags", "bytes", "ms", "RSS MB"))
    reasons = []
    for row in rows:
        print(_case(row) + _ours(row) + _llvm(row["llvm"], reasons))
    for number, reason in enumerate(reasons, 1):
        print(f"[{number}] llvm-mc cannot: {reason}")


def print_ratios(scalings):
    print(f"\nWhat {GROWTH} times the code and epilogs costs (target: at most {TARGET} times)")
    print(RATIOS.format("arch", "epilogs", "distinct", "limit", "time", "memory", "target"))
    for scaling in scalings:
        small, large = scaling["small"], scaling["large"]
        counts = [f"{small[key]:,} to {large[key]:,}" for key in ("epilogs", "distinct")]
        ratios = [f"{scaling[key]:.1f}" for key in ("seconds_ratio", "peak_bytes_ratio")]
        verdict = "met" if scaling["met"] else "MISSED"
        print(RATIOS.format(large["arch"], *counts, _limit(large), *ratios, verdict))


def _limit(row):
    return amount(row["limit"]) if row["limit"] else "-"


def _case(row):
    cold = f"{row['cold_share']:.0%}" if row["cold_share"] else "-"
    size = amount(row["size"])
    return CASE.format(row["arch"], size, row["epilogs"], row["distinct"], _limit(row), cold)


def _ours(row):
    unsplit = row["unsplit_bytes"]
    return OURS.format(
        row["fragments"],
        row["unwind_bytes"],
        f"{row['overhead_bytes'] / unsplit:.1%}" if unsplit else "-",
        f"{row['seconds'] * 1000:.1f}",
        f"{row['split_seconds'] * 1000:.1f}",
        f"{row['peak_bytes'] / MB:.2f}",
        "proved" if row["verified"] else "-",
    )


def _llvm(figures, reasons):
    if figures is None:
        return " | not installed"
    if reason := figures.get("cannot"):
        if reason not in reasons:
            reasons.append(reason)
        return f" | [{reasons.index(reason) + 1}]"
    milliseconds, megabytes = figures["seconds"] * 1000, figures["peak_bytes"] / MB
    return LLVM.format(
        figures["fragments"], figures["unwind_bytes"], f"{milliseconds:.1f}", f"{megabytes:.0f}"
    )
