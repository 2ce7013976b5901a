"""`pack`: several records in each row."""
