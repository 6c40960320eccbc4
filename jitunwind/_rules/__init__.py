"""Rules: where the caller is, in terms that belong to no file format."""

from jitunwind._rules.function import Rules
from jitunwind._rules.rule import LEAF, Address, Key, Location, Rule

__all__ = ["LEAF", "Address", "Key", "Location", "Rule", "Rules"]
