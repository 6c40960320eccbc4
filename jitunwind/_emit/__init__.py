"""The emitter-facing API."""
