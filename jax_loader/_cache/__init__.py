"""`.cache`: records written once as `.npz` shards, or kept decoded in memory. docs/cache.md describes the format."""
