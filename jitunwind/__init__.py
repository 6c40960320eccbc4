"""Checked unwind info for the ARM64 and Thumb-2 code that a JIT generates.

The names are those of `_public`. They load on first use, so that the command starts quickly.
"""

__version__ = "0.1.0"

TYPE_CHECKING = False  # even `typing` is slow to import

if TYPE_CHECKING:
    from jitunwind._public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module, util

        # `from jitunwind import dwarf` asks here first, and needs nothing but that module.
        if name.isidentifier() and util.find_spec(f"jitunwind.{name}"):
            return import_module(f"jitunwind.{name}")
        public = import_module("jitunwind._public")
        if name not in (exported := [*public.__all__, "__all__"]):
            raise AttributeError(f"module 'jitunwind' has no attribute {name!r}")
        globals().update({each: getattr(public, each) for each in exported})
        return globals()[name]

    def __dir__() -> list[str]:
        return __getattr__("__all__")
