"""Where an index comes from, other than a scan of its own: a scan that hosts share, or an earlier release."""
