"""Which files a reader reads: all of one split, and nothing else."""
