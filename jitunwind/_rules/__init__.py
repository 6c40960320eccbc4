"""Rules: where the caller is, in terms that belong to no file format."""

from jitunwind._rules.rule import LEAF, Address, InRegister, Key, Location, Rule, Undefined

__all__ = ["LEAF", "Address", "InRegister", "Key", "Location", "Rule", "Undefined"]
