"""Files of token numbers."""
