"""Checks that hosts agree with each other, and batches with each other."""
