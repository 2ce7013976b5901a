"""What is known about sound files: their headers, their limits, and decoding those that DALI cannot."""
