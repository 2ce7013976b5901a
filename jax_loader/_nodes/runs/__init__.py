"""Steps that keep runs of rows together."""
