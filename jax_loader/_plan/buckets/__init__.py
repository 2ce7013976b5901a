"""Batches that each come from one bucket, with a size of its own."""
