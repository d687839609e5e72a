"""An engine's state, out and in."""
