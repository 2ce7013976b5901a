"""Restoring a stored state into a graph, which may have changed."""
