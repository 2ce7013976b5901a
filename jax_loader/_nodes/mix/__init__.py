"""`mix`: an endless blend in which each child cycles through its own epochs."""
