"""Checked unwind info for the ARM64 and Thumb-2 code that a JIT generates.

Start with `UnwindInfo` to describe frames as you emit them, or `analyze` for finished code.
`verify` checks the result, a `FunctionTable` holds it, and `walk` reads a stack with that.
"""

__version__ = "0.1.0"

TYPE_CHECKING = False  # even `typing` is slow to import

# The names load on first use, so that the command starts quickly.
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
