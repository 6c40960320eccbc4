"""An arena without memory. Finding an FDE runs none of its code, so any libgcc can be asked."""

import ctypes
import subprocess

from examples.native import BLR_X2, compile_function
from tests.support import judges

BASE, SIZE, STRIDE = 0x7E57_0000_0000, 0x100000, 0x40
CODE, BLOCKS = compile_function(BLR_X2, save=["x19"], frame_pointer=True)


def known(pc):
    """The start of the function that libgcc finds at an address, or None."""
    find, bases = ctypes.CDLL("libgcc_s.so.1")._Unwind_Find_FDE, (ctypes.c_void_p * 3)()
    find.restype = ctypes.c_void_p
    return bases[2] if find(ctypes.c_void_p(pc), bases) else None


def build_library(source, target):
    flags = ["-shared", "-fPIC", "-nostdlib", "-fuse-ld=lld"]
    subprocess.run([judges.tool("clang-22"), *flags, source, "-o", target], check=True)
    return target
