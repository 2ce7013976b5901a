"""The plan layer: which records fill which places in the stream. Pure, and the same on every host."""
