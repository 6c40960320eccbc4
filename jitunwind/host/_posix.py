"""Linux and macOS: an `.eh_frame` for each function, for the unwinders and for gdb.

A section that served several functions would have to be replaced when one of them goes, while
another thread may be unwinding through the rest. With one each, an update never touches those.
"""

from collections.abc import Mapping

from jitunwind._errors import UnwindError
from jitunwind._table.table import Entry, FunctionTable
from jitunwind.dwarf import EhFrame, eh_frame
from jitunwind.host import _gdb, _perf
from jitunwind.host._memory import Buffer
from jitunwind.host._unwinders import LoadedEhFrame, find_unwinders


class FrameTable:
    """Keeps the unwinders of this process, gdb and perf in step with a table."""

    def __init__(
        self,
        table: FunctionTable,
        *,
        personality: int | None,
        lsda: Mapping[int, int] | None,
        gdb: bool,
        perf_map: bool,
    ) -> None:
        if lsda is not None and not isinstance(lsda, Mapping):
            raise UnwindError(f"lsda must map functions' addresses, not be {type(lsda).__name__}")
        if lsda is not None and personality is None:
            raise UnwindError("an lsda needs a personality to read it")
        eh_frame([], personality=personality)  # refuses a bad one, even for an empty table
        self._table, self._personality, self._lsda = table, personality, lsda
        self._perf_map = perf_map
        self._unwinders = find_unwinders()
        self._debugger = _gdb.find_interface() if gdb else None
        self._sections: dict[int, LoadedEhFrame] = {}
        self._symbol_files: dict[int, Buffer] = {}
        self._changed = {entry.address for entry in table}
        self.update()
        table._journals[self] = self._changed

    def update(self) -> None:
        changed = sorted(self._changed)
        # Whatever can fail comes first.
        added = [self._prepare(entries) for entries in map(self._entries_at, changed) if entries]
        if self._perf_map:
            _perf.append([(address, size, name) for address, size, name, _ in added])

        # Up to version 12, libgcc has a list with the highest address at its head. Removing
        # downwards and adding upwards keeps the work there.
        for address in reversed(changed):
            if address in self._sections:
                self._withdraw(address)
        for function in added:
            self._publish(*function)
        self._changed.difference_update(changed)

    def close(self) -> None:
        for address in sorted(self._sections, reverse=True):
            self._withdraw(address)
        del self._table._journals[self]

    def _entries_at(self, address: int) -> list[Entry]:
        """Those of the function that starts there, if one does."""
        entries, entry = [], self._table.lookup(address)
        while entry and entry.address == address:
            entries.append(entry)
            entry = self._table.lookup(address + _end(entry))
        return entries

    def _prepare(self, entries: list[Entry]) -> tuple[int, int, str, EhFrame]:
        """The address, size, name and section of a function."""
        first, size = entries[0], _end(entries[-1])
        lsda = None if self._lsda is None else self._lsda.get(first.address)
        frames = eh_frame(entries, personality=self._personality, lsda=lsda)
        name = _name(first) if self._debugger or self._perf_map else ""
        return first.address, size, name, frames

    def _publish(self, address: int, size: int, name: str, frames: EhFrame) -> None:
        section = LoadedEhFrame(Buffer(bytes(frames)), frames.fde_offsets, address)
        self._sections[address] = section
        for unwinder in self._unwinders:
            unwinder.add(section)
        if self._debugger:
            file = _gdb.symbol_file(name, address, size, bytes(frames))
            self._symbol_files[address] = self._debugger.add(file)

    def _withdraw(self, address: int) -> None:
        section = self._sections.pop(address)
        for unwinder in self._unwinders:
            unwinder.remove(section)
        section.buffer.free()
        if self._debugger:
            self._debugger.remove(self._symbol_files.pop(address))


def _end(entry: Entry) -> int:
    """Counted from the function's address."""
    return entry.rules.length if entry.rules else entry.block.end if entry.block else 0


def _name(entry: Entry) -> str:
    """One printable line, since a perf map ends a name at a newline and ELF at NUL."""
    name = entry.name or ("" if entry.owner is None else str(entry.owner))
    if not name.isprintable():
        name = repr(name)[1:-1]
    name = name or f"jit_{entry.address:x}"
    return f"{name}.part.{entry.offset}" if entry.offset and not entry.name else name
