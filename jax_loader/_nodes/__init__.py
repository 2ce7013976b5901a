"""One file for each operation on a source, with its plan, its read and, where it has one, its traced form."""
