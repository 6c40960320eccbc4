"""Which code this process can run, and on which system."""

import platform
import re
import sys
import sysconfig

from jitunwind._errors import UnwindError

_SYSTEMS = {"linux": "Linux", "darwin": "macOS", "win32": "Windows"}


def system_for(arch: str) -> str:
    """The name of the operating system, if this process can register code for `arch` with it."""
    system, own = _SYSTEMS.get(sys.platform), _own_architecture()
    if own != arch:
        raise UnwindError(
            f"this process runs {own} code, so it cannot register a table for {arch}; "
            f"jitunwind.walk reads one on any host"
        )
    if system is None:
        raise UnwindError(f"registering needs Linux, macOS or Windows, and this is {sys.platform}")
    if arch == "arm" and system != "Windows":
        raise UnwindError(
            f"32-bit {system} cannot register unwind info: its unwinder reads only the "
            f".ARM.exidx sections of loaded files"
        )
    return system


def _own_architecture() -> str:
    """The interpreter's, which an emulator or a 32-bit build makes differ from the machine's."""
    if sys.platform == "win32":
        # Such as win-arm64, or MSYS2's mingw_aarch64_ucrt_llvm.
        machine = re.sub(r"^(win-|mingw_)|_(ucrt|msvcrt|clang).*", "", sysconfig.get_platform())
    else:
        machine = platform.machine()
    if machine == "aarch64" or machine.startswith("arm"):
        return "arm64" if sys.maxsize > 1 << 32 else "arm"
    return machine
