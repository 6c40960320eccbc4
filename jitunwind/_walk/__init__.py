"""The table of a code arena, and the walker that reads a stack with it."""
