"""Large remote corpora: what hosts fetch, and what starting costs."""

SUITES = {}
