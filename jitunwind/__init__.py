"""Checked unwind info for the ARM64 and Thumb-2 code that a JIT generates."""

from jitunwind import arm, arm64
from jitunwind._check.dump import dump
from jitunwind._check.shape import FrameShape
from jitunwind._check.verifier import verify
from jitunwind._check.verifier.report import Finding, Report
from jitunwind._emit.builder import FrameLayout, build_frame
from jitunwind._emit.emitter import CodeBuffer, Emitter
from jitunwind._emit.fragment import UnwindFragmentInfo
from jitunwind._emit.infer import infer
from jitunwind._emit.info import UnwindInfo
from jitunwind._errors import UnwindError
from jitunwind._format.block import Block
from jitunwind._format.record import Epilog, Record
from jitunwind._model import Code, Step
from jitunwind._walk.table import Entry, FunctionTable
from jitunwind._walk.walker import Frame, walk

__all__ = [
    "Block",
    "Code",
    "CodeBuffer",
    "Emitter",
    "Entry",
    "Epilog",
    "Finding",
    "Frame",
    "FrameLayout",
    "FrameShape",
    "FunctionTable",
    "Record",
    "Report",
    "Step",
    "UnwindError",
    "UnwindFragmentInfo",
    "UnwindInfo",
    "arm",
    "arm64",
    "build_frame",
    "dump",
    "infer",
    "verify",
    "walk",
]
