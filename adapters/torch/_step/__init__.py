"""One step. `engine` is the way in."""
