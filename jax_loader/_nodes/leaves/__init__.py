"""The nodes that have no input: readers, arrays, sequences, step functions and iterators."""
