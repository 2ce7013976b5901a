"""The transform layer: traces a DALI function, keys its random operators and runs it."""
