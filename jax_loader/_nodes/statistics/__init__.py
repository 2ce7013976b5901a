"""`statistics`: moments and quantiles of fields, in one stored pass."""
