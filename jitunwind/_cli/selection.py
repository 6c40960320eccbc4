"""What `dump` and `verify` share: reading a binary, choosing its entries, and naming them."""

import argparse
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import translate

from jitunwind._binaries.binary import Binary, UnwindEntry
from jitunwind._binaries.detect import MAX_FILE_SIZE, read_binary
from jitunwind._cli import console
from jitunwind._errors import UnwindError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="a PE image or a COFF object; - is standard input"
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
        type=_address,
        help="only the entry that covers this RVA or virtual address, such as 0x1a40",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def _address(text: str) -> int:
    with suppress(ValueError):
        if 0 <= (address := int(text, 0)) < 1 << 64:
            return address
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


def load(data: bytes, options: argparse.Namespace) -> tuple[Binary, Sequence[UnwindEntry]]:
    """The file, and the entries that any of the filters ask for."""
    path = console.name_of(options.file)
    with as_a_whole(options):
        binary = read_binary(data)
    for warning in binary.warnings:
        console.complain(f"jitunwind: {path}: warning: {warning}")

    filters = {f"is named {name}": _is_named(name, binary) for name in options.name}
    filters |= {f"covers {at:#x}": _covers(at, binary.image_base) for at in options.address}
    for wanted, accepts in filters.items():
        # Otherwise a misspelt name would pass as a file with nothing wrong in it.
        if not any(map(accepts, binary.entries)):
            raise console.CannotRunError(f"{path}: no entry {wanted}")
    if not filters:
        return binary, binary.entries
    return binary, [e for e in binary.entries if any(accepts(e) for accepts in filters.values())]


def _is_named(pattern: str, binary: Binary) -> Callable[[UnwindEntry], bool]:
    # Mangled C++ names are full of `?`, so only `*` is special.
    matches = re.compile(translate(re.sub(r"[?[]", r"[\g<0>]", pattern))).match
    starts = {address for address, names in binary.names.items() if any(map(matches, names))}
    return lambda entry: entry.start in starts


def _covers(address: int, image_base: int) -> Callable[[UnwindEntry], bool]:
    def accepts(entry: UnwindEntry) -> bool:
        return any(
            at == entry.start or (entry.block and entry.block.start <= at < entry.block.end)
            for at in (address, address - image_base)
        )

    return accepts


def title(entry: UnwindEntry) -> str:
    """Such as `fib at 0x1040`, or `fib at .text+0x40` in an object."""
    if entry.start is None:
        return "an entry without a start"
    where = f"{entry.place.section}+{entry.place.offset:#x}" if entry.place else hex(entry.start)
    return f"{entry.name or 'entry'} at {where}"


def identity(entry: UnwindEntry) -> dict[str, object]:
    return {
        "start": entry.start,
        "end": entry.block and entry.block.end,
        "name": entry.name,
        "place": entry.place and entry.place._asdict(),
    }


def summary(binary: Binary, chosen: Sequence[UnwindEntry]) -> str:
    total = len(binary.entries)
    share = "" if len(chosen) == total else f"{len(chosen)} of "
    noun = "entry" if total == 1 else "entries"
    return f"{binary.machine} {binary.format}, {share}{total} {noun}"
