from tests.storage.fixtures import bucket, cache, limit, no_pauses, proxy  # noqa: F401
