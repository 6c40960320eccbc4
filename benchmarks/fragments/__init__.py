"""The parts of the splitting benchmark, which benchmarks/splitting.py runs."""
