"""Fitting a saved run to a live one: by name, by the meaning of axes, and across the frameworks' conventions."""
