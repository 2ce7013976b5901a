"""`patches`: parts of each record's arrays."""
