"""Whether this is still the same data and the same program. States, caches, passes and indexes all ask here."""
