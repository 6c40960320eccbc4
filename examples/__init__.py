"""Programs that embed jitunwind. Run them from the root of the repository."""
