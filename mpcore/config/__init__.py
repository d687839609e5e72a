"""Policies as files: mpcore's own, and the configs of other tools."""
