"""What a run has given so far: how far each source has come, and in which steps a record came."""
