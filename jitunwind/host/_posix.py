"""Linux and macOS: an `.eh_frame` for each function, for unwinders, debuggers and profilers."""

import os
from collections.abc import Mapping, Sequence

from jitunwind._errors import UnwindError, integer
from jitunwind._table.table import Entry, FunctionTable
from jitunwind.dwarf import eh_frame
from jitunwind.host import _gdb, _jitdump, _macos, _perf
from jitunwind.host._function import Function, lines_of, name_of
from jitunwind.host._unwinders import find_unwinders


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
        jitdump: str | os.PathLike[str] | None,
    ) -> None:
        if lsda is not None and not isinstance(lsda, Mapping):
            raise UnwindError(f"lsda must map functions' addresses, not be {type(lsda).__name__}")
        if lsda is not None and personality is None:
            raise UnwindError("an lsda needs a personality to read it")
        eh_frame([], personality=personality)  # refuses a bad one, even for an empty table
        self._table, self._personality = table, personality
        self._lsda = {} if lsda is None else lsda
        self._perf_map = perf_map
        self._jitdump = None if jitdump is None else _jitdump.resolve(jitdump)
        self._unwinders = find_unwinders()
        self._debugger = _gdb.find_interface() if gdb else None
        self._functions: dict[int, Function] = {}
        self._former_keys: set[int] = set()  # of lsda: a later function may come to span them
        self._changed = {entry.address for entry in table}
        self._release_arena = _macos.claim(table.base, table.size)
        table._journals[self] = self._changed
        try:
            self.update()
        except BaseException:
            self.close()
            raise

    def update(self) -> None:
        changed = sorted(self._changed)
        self._former_keys.update(filter(self._lsda.__contains__, changed))
        # What calls the user's objects or writes files can fail, so it comes first.
        added = [self._describe(entries) for entries in map(self._entries_at, changed) if entries]
        if self._jitdump:
            _jitdump.append(self._jitdump, self._table, added)
        if self._perf_map:
            _perf.append(added)
        # This keeps their owners to the end, since an owner's finalizer may change the table.
        removed = [self._functions[at] for at in changed if at in self._functions]
        lost = self._replace(removed, added)
        self._changed.difference_update(changed)
        if lost:
            self._replace(lost, [])
            self._changed.update(each.address for each in lost)
            cause = "libgcc cannot find it once it is registered, so it must not run"
            hint = "frames that something else has registered may span its address"
            raise UnwindError(f"{cause}; {hint}", place=f"function at {lost[0].address:#x}")

    def close(self) -> None:
        removed = [self._functions[at] for at in sorted(self._functions)]
        self._replace(removed, [])
        self._release_arena()
        del self._table._journals[self]

    def _replace(self, removed: Sequence[Function], added: Sequence[Function]) -> list[Function]:
        """Returns those that some unwinder cannot find."""
        lost: dict[int, Function] = {}
        for unwinder in self._unwinders:
            lost.update((each.address, each) for each in unwinder.replace(removed, added))
        if self._debugger:
            self._debugger.replace(removed, added)
        for each in removed:
            del self._functions[each.address]
        self._functions.update((each.address, each) for each in added)
        return [lost[at] for at in sorted(lost)]

    def _entries_at(self, address: int) -> list[Entry]:
        """Those of the function that starts there, if one does."""
        entries, entry = [], self._table.lookup(address)
        while entry and entry.address == address:
            entries.append(entry)
            entry = self._table.lookup(_end(entry))
        return entries

    def _describe(self, entries: list[Entry]) -> Function:
        first, end = entries[0], _end(entries[-1])
        self._refuse_inner_keys(first.address, end)
        lsda = self._lsda.get(first.address)
        frames = eh_frame(entries, personality=self._personality, lsda=lsda)
        is_shown = self._debugger or self._perf_map or self._jitdump
        name, lines = (name_of(first), lines_of(first, end)) if is_shown else ("", [])
        fde_offset = frames.fde_offsets[0]
        return Function(first.address, end, bytes(frames), fde_offset, name, first, lines)

    def _refuse_inner_keys(self, address: int, end: int) -> None:
        """It goes through the fewer: the keys, or the function's bytes."""
        lsda, inside = self._lsda, range(address + 1, end)
        keys = lsda if len(lsda) < len(inside) else filter(lsda.__contains__, inside)
        for key in keys:
            if integer(key, "a key of lsda") in inside and key not in self._former_keys:
                cause = f"there is an lsda for {key:#x}, which is inside it and not at its start"
                raise UnwindError(cause, place=f"function at {address:#x}")


def _end(entry: Entry) -> int:
    length = entry.rules.length if entry.rules else entry.block.end if entry.block else 0
    return entry.address + length
