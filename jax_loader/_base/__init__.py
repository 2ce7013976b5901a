"""What every layer shares: errors, limits, columns, progress bars and optional imports."""
