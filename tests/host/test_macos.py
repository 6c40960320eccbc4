"""The callback for macOS's unwinder, run under Unicorn on this process's own memory."""

import ctypes
import mmap
import re
import struct
from functools import cache

import pytest
import unicorn
from unicorn import arm64_const

import jitunwind as ju
from jitunwind import host
from jitunwind.host import _macos, _memory
from tests.host.arena import BASE, SIZE

ADD = "__unw_add_find_dynamic_unwind_sections"
UNW_ENOMEM = -6541
SECTIONS, RETURN, PAGE = 0x1000, 0x1800, 0x1000
UNSET = 64 * b"\xa5"  # libunwind does not clear the structure, though its header says so
# mach-o/loader.h: MH_MAGIC_64, CPU_TYPE_ARM64, CPU_SUBTYPE_ARM64_ALL, MH_DYLIB, and no commands
PLAIN_ARM64 = bytes.fromhex("cffaedfe 0c000001 00000000 06000000") + bytes(16)
PRESERVED = [getattr(arm64_const, f"UC_ARM64_REG_X{n}") for n in range(18, 30)]


class LibSystem:
    """This process's C library, with the two functions that only macOS has."""

    def __init__(self, monkeypatch):
        self.callbacks, self.flushed, self.status = [], [], 0
        self.functions = {ADD: self._add, "sys_icache_invalidate": self._flush}
        monkeypatch.setattr(_macos, "address_of", lambda _, name: self.functions.get(name))
        monkeypatch.setattr(_macos, "function", self._function)
        monkeypatch.setattr(_macos, "_arenas", cache(_macos._arenas.__wrapped__))

    def claims(self, address):
        (callback,) = self.callbacks
        cpu = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
        cpu.mem_map(SECTIONS, PAGE)
        cpu.mem_write(SECTIONS, UNSET)
        cpu.mem_map_ptr(callback, PAGE, unicorn.UC_PROT_READ | unicorn.UC_PROT_EXEC, callback)
        cpu.hook_add(unicorn.UC_HOOK_MEM_READ_UNMAPPED, self._share)
        for register in PRESERVED:
            cpu.reg_write(register, register)
        cpu.reg_write(arm64_const.UC_ARM64_REG_X0, address)
        cpu.reg_write(arm64_const.UC_ARM64_REG_X1, SECTIONS)
        cpu.reg_write(arm64_const.UC_ARM64_REG_LR, RETURN)
        cpu.emu_start(callback, RETURN, count=1000)
        assert cpu.reg_read(arm64_const.UC_ARM64_REG_PC) == RETURN
        assert [*map(cpu.reg_read, PRESERVED)] == PRESERVED
        after, found = cpu.mem_read(SECTIONS, len(UNSET)), cpu.reg_read(arm64_const.UC_ARM64_REG_W0)
        if found:
            dso_base, *sections = struct.unpack_from("<5Q", after)
            assert ctypes.string_at(dso_base, 32) == PLAIN_ARM64
            assert sections == [0, 0, 0, 0]
        assert after[40 * found :] == UNSET[40 * found :]
        return found

    def _share(self, cpu, access, address, *rest):
        cpu.mem_map_ptr(address & -PAGE, PAGE, unicorn.UC_PROT_READ, address & -PAGE)
        return True

    def _function(self, library, name, *types):
        if name in self.functions:
            return ctypes.CFUNCTYPE(*types)(self.functions[name])
        return _memory.function(library, name, *types)

    def _add(self, callback):
        if not self.status:
            self.callbacks.append(callback)
        return self.status

    def _flush(self, address, size):
        self.flushed.append(range(address, address + size))


@pytest.fixture
def system(monkeypatch, table):
    return LibSystem(monkeypatch)


def test_it_answers_for_open_arenas_and_nothing_else(system):
    tables = [ju.FunctionTable("arm64", BASE + 2 * n * SIZE, SIZE >> n % 3) for n in range(10)]
    registrations = [host.register(table) for table in tables]
    for registration in registrations[::2]:
        registration.close()
    for n, table in enumerate(tables):
        end = table.base + table.size
        answers = [*map(system.claims, [table.base - 1, table.base, end - 1, end])]
        assert answers == [0, n % 2, n % 2, 0]
    assert [*map(system.claims, [0, (1 << 64) - 1])] == [0, 0]


def test_arenas_that_come_and_go_do_not_lengthen_the_search(system):
    for n in range(300):  # more than `claims` has instructions for
        host.register(ju.FunctionTable("arm64", BASE + n * SIZE, SIZE)).close()
    host.register(ju.FunctionTable("arm64", BASE - SIZE, SIZE))
    assert [*map(system.claims, [BASE - 4, BASE, BASE + 299 * SIZE])] == [1, 0, 0]


def test_the_code_is_flushed_and_never_both_writable_and_executable(system, table):
    host.register(table)
    (callback,), (flushed,) = system.callbacks, system.flushed
    assert callback in flushed
    assert ctypes.string_at(callback, len(flushed)).endswith(PLAIN_ARM64)
    with open("/proc/self/maps") as maps:
        rows = re.findall(r"^(\w+)-(\w+) (\S+)", maps.read(), re.MULTILINE)
    assert [rights for a, b, rights in rows if int(a, 16) <= callback < int(b, 16)] == ["r-xp"]


def test_an_older_system_gets_no_code(system, table):
    del system.functions[ADD]
    host.register(table).close()
    assert not system.flushed


def test_a_full_list_of_callbacks_is_reported_until_it_has_room(system, table):
    system.status = UNW_ENOMEM
    with pytest.raises(ju.UnwindError, match="failed with -6541; other JITs may have taken"):
        host.register(table)
    system.status = 0
    host.register(table)
    assert system.claims(BASE)


def test_a_refusal_of_executable_memory_names_the_entitlement(system, table):
    system.functions["mprotect"] = lambda page, size, rights: -bool(rights & mmap.PROT_EXEC)
    with pytest.raises(ju.UnwindError, match="allow-unsigned-executable-memory"):
        host.register(table)
    assert not system.callbacks
