"""The names that `jitunwind` itself offers."""

from jitunwind import arm, arm64
from jitunwind._analysis.rules import analyze
from jitunwind._dump import dump
from jitunwind._emit.emitter import CodeBuffer, Emitter
from jitunwind._emit.fragment import UnwindFragmentInfo
from jitunwind._emit.info import UnwindInfo
from jitunwind._errors import UnwindError
from jitunwind._frames.builder import FrameLayout, build_frame
from jitunwind._frames.shape import FrameShape
from jitunwind._infer import infer
from jitunwind._isa.steps import Code, Step
from jitunwind._rules import Rule, Rules
from jitunwind._table.table import Entry, FunctionTable
from jitunwind._verify import verify
from jitunwind._verify.report import Finding, Report
from jitunwind._walk.walker import Frame, walk
from jitunwind._xdata.block import Block
from jitunwind._xdata.record import Epilog, Record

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
    "Rule",
    "Rules",
    "Step",
    "UnwindError",
    "UnwindFragmentInfo",
    "UnwindInfo",
    "analyze",
    "arm",
    "arm64",
    "build_frame",
    "dump",
    "infer",
    "verify",
    "walk",
]
