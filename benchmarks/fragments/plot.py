"""Draws the figures. This is the only module that needs matplotlib."""

from matplotlib.figure import Figure

from benchmarks.fragments.sweeps import GROWTH, MB, TARGET
from benchmarks.fragments.table import amount

ARCHS = {"arm64": ("ARM64", "tab:blue"), "arm": ("Thumb-2", "tab:orange")}


def draw(results, path):
    figure = Figure(figsize=(11, 6.4), layout="constrained")
    (fragments, time, memory), (limit, density, scaling) = figure.subplots(2, 3)
    sweeps = results["sweeps"]
    usual = amount(sweeps["limit"][0]["size"])

    _curves(fragments, sweeps["size"], "size", lambda row: row["fragments"])
    fragments.set(title="Fragments", xlabel="function size")
    fragments.legend(fontsize="small", loc="upper left")
    _curves(time, sweeps["size"], "size", lambda row: row["seconds"] * 1000)
    time.set(title="CPU time", xlabel="function size", ylabel="ms")
    _curves(memory, sweeps["size"], "size", lambda row: row["peak_bytes"] / MB)
    memory.set(title="Peak memory", xlabel="function size", ylabel="MB")
    _curves(limit, sweeps["limit"], "limit", _overhead)
    limit.set(title=f"Bytes over the unsplit {usual}", xlabel="fragment limit", ylabel="%")
    _curves(density, sweeps["density"], "spacing", lambda row: row["unwind_bytes"])
    density.set(title=f"Unwind bytes of {usual}", xlabel="code per epilog", ylabel="bytes")
    _ratios(scaling, results["scaling"])
    figure.savefig(path, dpi=90)


def _overhead(row):
    return 100 * row["overhead_bytes"] / row["unsplit_bytes"]


def _curves(axes, rows, key, value):
    for arch, (name, color) in ARCHS.items():
        ours = [row for row in rows if row["arch"] == arch]
        axes.loglog([row[key] for row in ours], [*map(value, ours)], ".-", color=color, label=name)
        theirs = [row for row in ours if row["llvm"] and "cannot" not in row["llvm"]]
        if theirs:
            points = [row[key] for row in theirs], [value(row["llvm"]) for row in theirs]
            axes.loglog(
                *points, "o:", color=color, fillstyle="none", label=f"{name}, llvm-mc process"
            )
    ticks = sorted({row[key] for row in rows})
    ticks = ticks[1::2] if len(ticks) > 6 else ticks
    axes.set_xticks(ticks, map(amount, ticks))
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.minorticks_off()
    axes.grid(alpha=0.3)


def _ratios(axes, scalings):
    places = range(len(scalings))
    axes.plot([s["seconds_ratio"] for s in scalings], places, "ko", label="time")
    axes.plot([s["peak_bytes_ratio"] for s in scalings], places, "gs", label="memory")
    axes.axvline(TARGET, color="tab:red", linestyle="--", label="target")
    axes.set_yticks(places, [_label(s["large"]) for s in scalings], fontsize="small")
    axes.invert_yaxis()
    axes.set_xlim(left=0)
    most = scalings[0]["large"]["epilogs"]
    axes.set(title=f"{most // GROWTH:,} to {most:,} epilogs", xlabel="times the cost")
    axes.legend(fontsize="small", loc="upper left")
    axes.grid(alpha=0.3)


def _label(row):
    kind = "distinct" if row["distinct"] > 1 else "identical"
    return (
        f"{ARCHS[row['arch']][0]}, {kind}\n{amount(row['limit']) if row['limit'] else 'no'} limit"
    )
