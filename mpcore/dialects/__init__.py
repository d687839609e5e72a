"""Each framework's own optimizers as rules. They are here so that files convert with no framework installed."""
