"""`.map_batches`: a model on whole batches, and how a cache tells its rounding from a change."""
