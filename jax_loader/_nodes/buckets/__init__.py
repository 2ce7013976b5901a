"""`bucket`: every batch comes from records that have about the same length, duration or shape."""
