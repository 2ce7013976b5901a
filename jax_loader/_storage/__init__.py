"""Files for the formats: paths, byte ranges, indexes and caches, local or remote."""
