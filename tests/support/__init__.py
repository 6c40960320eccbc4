"""What several tests share: generated functions, an emulator and the outside judges."""
