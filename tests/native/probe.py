"""Calls a build of probe.cpp from an ARM64 Python."""

import ctypes

REGISTERS = [f"x{n}" for n in range(19, 29)] + [f"d{n}" for n in range(8, 16)]


class Probe:
    """It uses the unwinder that it was linked with. A chain is a list of words."""

    def __init__(self, path):
        self.library = ctypes.CDLL(path)

    def address(self, symbol):
        return ctypes.cast(self.library[symbol], ctypes.c_void_p).value

    def enter(self, chain):
        """Whether the chain threw, the registers that it damaged, and what the probe noted."""
        before = [0x0101010101010101 * (n + 1) for n in range(len(REGISTERS))]
        after = (ctypes.c_uint64 * len(before))(*before)
        threw, noted = self._call("enter_with", chain, after)
        damaged = [name for name, a, b in zip(REGISTERS, before, after, strict=True) if a != b]
        return threw, damaged, noted

    def escape(self, chain):
        """What the probe noted in a chain that does not return."""
        return self._call("escape_from", chain)[1]

    def _call(self, symbol, chain, *arguments):
        count = ctypes.c_int.in_dll(self.library, "seen_count")
        count.value = 0
        result = self.library[symbol]((ctypes.c_void_p * len(chain))(*chain), *arguments)
        return result, (ctypes.c_uint64 * count.value).in_dll(self.library, "seen")[:]

    def unwinder(self):
        """The file that the probe's calls to the unwinder reach."""
        scope = ctypes.CDLL(None) if hasattr(ctypes.CDLL(None), "_Unwind_GetIP") else self.library
        info = (ctypes.c_char_p * 4)()
        ctypes.CDLL(None).dladdr(scope._Unwind_GetIP, info)
        return info[0].decode()
