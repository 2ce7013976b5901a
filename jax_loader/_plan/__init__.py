"""What nodes share: their protocol, planned rows, permutations, and the cutting of a stream into batches."""
