"""A registration in the long run: reused memory, other JITs, forks and many arenas."""

import ctypes
import gc
import os
import signal
import threading
import weakref
from contextlib import contextmanager

import pytest

import jitunwind as ju
from jitunwind import dwarf, host
from jitunwind.host import _libgcc, _unwinders
from tests.host.arena import BASE, BLOCKS, CODE, SIZE, STRIDE, known
from tests.support.code_cache import CodeCache, function_of

LONG = function_of(2 * STRIDE)[1]


@pytest.fixture
def unwinders(table, monkeypatch):
    """New ones, with groups so small that few functions split and join them."""
    monkeypatch.setattr(_libgcc, "_GROUP_LIMIT", 8)
    monkeypatch.setattr(_unwinders, "_known", {})
    _unwinders._search.cache_clear()
    yield _unwinders.find_unwinders()
    _unwinders._search.cache_clear()


@pytest.mark.usefixtures("unwinders")
@pytest.mark.parametrize("per_update", [1, 25])
def test_a_first_fit_cache_loses_no_function(table, per_update):
    cache, registration = CodeCache(table, capacity=150, seed=per_update), host.register(table)
    for _ in range(20):
        for step in range(50):
            cache.step()
            if (step + 1) % per_update == 0:
                registration.update()
        ends = [address + size for address, size in cache.live.items()]
        for pc in [*cache.live, *ends, *(end - 1 for end in ends)]:
            entry = table.lookup(pc)
            assert known(pc) == (entry and entry.address)
    registration.close()
    assert not any(map(known, cache.live))


def test_what_lives_on_is_found_at_every_step_of_an_update(table, unwinders, monkeypatch):
    cache, registration = CodeCache(table, capacity=40, seed=3), host.register(table)
    lasting, missed = set(), []

    def watched(call):
        def step(*arguments):
            call(*arguments)
            missed.extend(address for address in lasting if known(address) != address)

        return step

    for calls in (each._calls for each in unwinders if hasattr(each, "_calls")):
        for name in ("register", "deregister", "register_array", "deregister_array"):
            monkeypatch.setattr(calls, name, watched(getattr(calls, name)))
    for _ in range(60):
        before = set(cache.live)
        added = {cache.step() for _ in range(5)}
        lasting = (before - added) & cache.live.keys()
        registration.update()
    lasting = set()
    assert missed == []


@contextmanager
def registered_by_hand(address):
    libgcc = ctypes.CDLL("libgcc_s.so.1")
    section = ctypes.create_string_buffer(bytes(dwarf.eh_frame(BLOCKS, address=address)))
    libgcc["__register_frame"](section)
    assert known(address) == address
    yield
    libgcc["__deregister_frame"](section)


@pytest.mark.usefixtures("unwinders")
def test_another_jit_may_take_a_page_between_two_functions(table):
    for address in BASE, BASE + 0x2000:
        table.add(address, BLOCKS)
    with host.register(table), registered_by_hand(BASE + 0x1000):
        pages = range(BASE, BASE + 0x3000, 0x1000)
        assert list(map(known, pages)) == list(pages)


@pytest.mark.usefixtures("unwinders")
def test_frames_that_were_registered_by_hand_may_lie_among_ours(table):
    addresses = range(BASE, BASE + 5 * STRIDE, STRIDE)
    for address in addresses[::2]:
        table.add(address, BLOCKS)
    with registered_by_hand(addresses[1]), registered_by_hand(addresses[3]), host.register(table):
        assert list(map(known, addresses)) == list(addresses)


def test_a_function_that_is_lost_raises_until_it_is_found(table, unwinders, monkeypatch):
    registration, finds = host.register(table), _libgcc._Calls.finds
    table.add(BASE, BLOCKS)
    table.add(BASE + STRIDE, BLOCKS)
    with monkeypatch.context() as patch:
        patch.setattr(_libgcc._Calls, "finds", lambda it, pc: finds(it, pc) and pc < BASE + STRIDE)
        with pytest.raises(ju.UnwindError, match=f"{BASE + STRIDE:#x}: libgcc cannot find it"):
            registration.update()
    assert (known(BASE), known(BASE + STRIDE)) == (BASE, None)
    registration.update()
    assert known(BASE + STRIDE) == BASE + STRIDE


@pytest.mark.parametrize("other_keys", [0, 100])
@pytest.mark.parametrize("offset", [1, 4, len(CODE) - 1])
def test_an_lsda_inside_a_function_is_refused(table, offset, other_keys):
    table.add(BASE, BLOCKS)
    lsda = dict.fromkeys([BASE + offset, *range(BASE + len(CODE), BASE + SIZE)[:other_keys]], 8)
    with pytest.raises(ju.UnwindError, match=f"lsda for {BASE + offset:#x}, which is inside it"):
        host.register(table, personality=4, lsda=lsda)
    assert known(BASE) is None


def test_the_lsda_of_a_removed_function_may_stay_in_the_mapping(table):
    table.add(BASE + STRIDE, BLOCKS)
    registration = host.register(table, personality=4, lsda={BASE + STRIDE: 8})
    table.remove(BASE + STRIDE)
    table.add(BASE, LONG)
    registration.update()
    assert known(BASE + STRIDE) == BASE


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_an_update_can_register(table):
    inside, forking = threading.Event(), threading.Event()

    class Waiting(dict):
        def get(self, key):
            inside.set()
            forking.wait()

    registration = host.register(table, personality=4, lsda=Waiting())
    table.add(BASE, BLOCKS)
    threading.Thread(target=registration.update).start()
    inside.wait()
    threading.Timer(0.05, forking.set).start()
    if not (child := os.fork()):
        signal.alarm(10)
        try:
            host.register(ju.FunctionTable("arm64", BASE + SIZE, 8)).close()
            os._exit(known(BASE) != BASE)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


class Module:
    """Only the garbage collector can free it."""

    def __init__(self):
        self.itself = self


@pytest.mark.usefixtures("unwinders")
def test_a_finalizer_may_close_another_registration(table, monkeypatch):
    below, finds = ju.FunctionTable("arm64", BASE - STRIDE, STRIDE), _libgcc._Calls.finds
    below.add(below.base, BLOCKS)
    doomed, registration, litter = host.register(below), host.register(table), []

    def finds_amid_garbage(calls, pc):
        if not litter:
            weakref.finalize(Module(), doomed.close)
            litter.extend([] for _ in range(3 * gc.get_threshold()[0]))
        return finds(calls, pc)

    monkeypatch.setattr(_libgcc._Calls, "finds", finds_amid_garbage)
    table.add(BASE, BLOCKS)
    registration.update()
    gc.collect()
    assert (known(below.base), known(BASE)) == (None, BASE)


@pytest.mark.parametrize("switch", [gc.disable, gc.enable])
def test_the_garbage_collector_is_left_as_it_was(table, switch):
    switch()
    with host.register(table), pytest.raises(ju.UnwindError, match="overlaps"):
        host.register(table)
    assert gc.isenabled() == (switch is gc.enable)


def test_an_owner_that_an_update_frees_may_change_the_table(table):
    table.add(BASE, BLOCKS, owner=lambda: None)
    weakref.finalize(table.lookup(BASE).owner, table.remove, BASE + STRIDE)
    registration = host.register(table)
    table.remove(BASE)
    table.add(BASE + STRIDE, BLOCKS)
    registration.update()
    registration.update()
    assert (len(table), known(BASE + STRIDE)) == (0, None)


def test_an_owner_that_closing_frees_may_close_again(table):
    table.add(BASE, BLOCKS, owner=lambda: None)
    registration, neighbour = host.register(table), ju.FunctionTable("arm64", BASE + SIZE, 8)
    weakref.finalize(table.lookup(BASE).owner, registration.close)
    host.register(neighbour)
    table.remove(BASE)
    registration.close()
    with pytest.raises(ju.UnwindError, match="still registered"):
        host.register(neighbour)


@pytest.mark.usefixtures("table")
def test_arenas_may_touch_but_not_overlap():
    starts = [BASE + 0x100 * number for number in (4, 0, 6, 2)]
    registrations = [host.register(ju.FunctionTable("arm64", at, 0x100)) for at in starts]
    for start in starts:
        for base, size in (start - 4, 8), (start + 0xFC, 8), (start - 0x80, 0x200), (start + 4, 4):
            with pytest.raises(ju.UnwindError, match=f"overlaps the arena at {start:#x}"):
                host.register(ju.FunctionTable("arm64", base, size))
        host.register(ju.FunctionTable("arm64", start + 0x100, 0x100)).close()
    registrations[0].close()
    host.register(ju.FunctionTable("arm64", starts[0], 0x100))
