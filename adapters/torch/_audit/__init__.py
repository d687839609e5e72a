"""Whether a model is safe in 16 bits, whether it is faster, and if not, why. `run.py` is the way in."""
