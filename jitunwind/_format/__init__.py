"""The unwind formats: pure functions over frozen values."""
