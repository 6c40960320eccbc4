"""What `dump` and `verify` share: reading a file, choosing its entries, and naming them."""

import argparse
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import translate

from jitunwind._binaries.binary import Binary, UnwindEntry
from jitunwind._binaries.detect import MAX_FILE_SIZE, File, read_file
from jitunwind._cli import console
from jitunwind._errors import UnwindError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        metavar="FILE",
        help="a PE, COFF or ELF file, an archive, or JSON; - is standard input",
    )
    parser.add_argument(
        "--name",
        action="append",
        default=[],
        help="only the entries that start at this export or symbol; * stands for any text",
    )
    parser.add_argument(
        "--address",
        action="append",
        default=[],
        type=address,
        help="only the entry that covers this RVA or virtual address, such as 0x1a40",
    )
    parser.add_argument("--arch", choices=["arm64", "arm"], help="of JSON that does not say")
    parser.add_argument("--json", action="store_true", help="print JSON")


def address(text: str) -> int:
    with suppress(ValueError):
        if 0 <= (number := int(text, 0)) < 1 << 64:
            return number
    raise argparse.ArgumentTypeError(f"expected an address such as 0x1a40, not {text!r}")


@contextmanager
def as_a_whole(options: argparse.Namespace) -> Iterator[None]:
    """Around work on the file as a whole, without which the command cannot run."""
    try:
        yield
    except UnwindError as error:
        raise console.CannotRunError(f"{console.name_of(options.file)}: {error}") from None


def read(options: argparse.Namespace) -> bytes:
    return console.read(options.file, MAX_FILE_SIZE)


def load(data: bytes, options: argparse.Namespace) -> File:
    path = console.name_of(options.file)
    with as_a_whole(options):
        file = read_file(data, options.arch)
    for failure in file.failures:
        console.complain(f"jitunwind: {path}: {failure}")
    for binary in file.binaries:
        for warning in binary.warnings:
            console.complain(f"jitunwind: {path}: {_member(binary)}warning: {warning}")
    return file


def status(file: File, *, has_faults: bool) -> int:
    """An archive does not pass while one of its members is unread."""
    return 1 if has_faults else 2 if file.failures else 0


def chosen(
    lists: Sequence[tuple[Binary, Sequence[UnwindEntry]]], options: argparse.Namespace
) -> list[Sequence[UnwindEntry]]:
    """Of each list, the entries that any of the filters ask for."""
    if not (options.name or options.address):
        return [entries for _, entries in lists]
    filters = _Filters(options.name, options.address)
    kept = [filters.keep(binary, entries) for binary, entries in lists]
    # Otherwise a misspelt name would pass as a file with nothing wrong in it.
    for wanted in filters.unmatched():
        raise console.CannotRunError(f"{console.name_of(options.file)}: no entry {wanted}")
    return kept


class _Filters:
    """Names and addresses, which are looked up, since a profiler may bring thousands."""

    def __init__(self, names: list[str], addresses: list[int]) -> None:
        self._names, self._addresses = dict.fromkeys(names), sorted(set(addresses))
        # Mangled C++ names are full of `?`, so only `*` is special.
        self._patterns = {
            name: re.compile(translate(re.sub(r"[?[]", r"[\g<0>]", name)))
            for name in names
            if "*" in name
        }
        self._matched: set[str] = set()
        self._covered: set[tuple[int, int]] = set()  # slices of the addresses

    def keep(self, binary: Binary, entries: Sequence[UnwindEntry]) -> Sequence[UnwindEntry]:
        return [it for it in entries if self._is_named(it) | self._covers(it, binary.image_base)]

    def _is_named(self, entry: UnwindEntry) -> bool:
        found = {name for name in entry.names if name in self._names}
        found |= {text for text, it in self._patterns.items() if any(map(it.match, entry.names))}
        self._matched |= found
        return bool(found)

    def _covers(self, entry: UnwindEntry, image_base: int) -> bool:
        if entry.start is None:
            return False
        start, end = entry.start, max(entry.end or 0, entry.start + 1)
        slices = [
            (bisect_left(self._addresses, base + start), bisect_left(self._addresses, base + end))
            for base in {0, image_base}
        ]
        self._covered.update(slices)
        return any(first < stop for first, stop in slices)

    def unmatched(self) -> Iterator[str]:
        yield from (f"is named {name}" for name in self._names if name not in self._matched)
        reached = 0
        for first, stop in sorted({*self._covered, (len(self._addresses),) * 2}):
            yield from (f"covers {at:#x}" for at in self._addresses[reached:first])
            reached = max(reached, stop)


def _member(binary: Binary) -> str:
    return "" if binary.member is None else f"{binary.member}: "


def title(binary: Binary, entry: UnwindEntry) -> str:
    """Such as `fib at 0x1040`, or `fib at .text+0x40` in an object."""
    if entry.start is None:
        return f"{_member(binary)}an entry without a start"
    where = f"{entry.place.section}+{entry.place.offset:#x}" if entry.place else hex(entry.start)
    return f"{_member(binary)}{entry.name or 'entry'} at {where}"


def identity(binary: Binary, entry: UnwindEntry) -> dict[str, object]:
    return {
        "start": entry.start,
        "end": entry.end,
        "name": entry.name,
        "place": entry.place and entry.place._asdict(),
    } | ({} if binary.member is None else {"member": binary.member})


def summary(file: File, count: int) -> str:
    total = sum(len(binary.entries) for binary in file.binaries)
    machines = " and ".join(dict.fromkeys(binary.machine for binary in file.binaries))
    share = "" if count == total else f"{count} of "
    return f"{machines} {file.format}, {share}{total} {'entry' if total == 1 else 'entries'}"
