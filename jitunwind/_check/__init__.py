"""Holds unwind codes against real instructions."""
