from tests.storage.fixtures import bucket, proxy  # noqa: F401
