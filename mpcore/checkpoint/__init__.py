"""The neutral checkpoint. docs/checkpoint-format.md describes it. Only `mpcore.Checkpoint` is public."""
