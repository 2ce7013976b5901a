"""Bytes from disks and object stores: listings, range reads, indexes and caches."""
