"""Orders in which each host needs only its own share of the stored blocks."""
