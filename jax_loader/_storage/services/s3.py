"""Range reads from S3.

s3fs's `cat_file` drops the reply's headers, which name the object's version, and its client spends over a millisecond
of CPU on each request. So a read is first signed here and sent straight through that client's own connections, with
its proxy and TLS settings. If that is turned down, the full client takes over for the bucket.
"""

from __future__ import annotations

import email.utils
import urllib.parse
import weakref
from typing import Any

from jax_loader._base.extras import require
from jax_loader._storage.services.generic import IN_FLIGHT, Service, stamp_of
from jax_loader._storage.store import File

# For each file system and bucket: the URL that keys are appended to, or `None` once the short way has been refused.
_prefixes: weakref.WeakKeyDictionary[Any, dict[str, str | None]] = weakref.WeakKeyDictionary()
_REFUSALS = (301, 302, 307, 400, 401, 403, 501)


class S3(Service):
    def connect(self, url: str, options: dict[str, Any]) -> Any:
        import fsspec

        require("s3fs", extra="s3", purpose="Reading from S3")
        config = {
            "max_pool_connections": IN_FLIGHT,
            "retries": {"total_max_attempts": 1},  # Ours are enough; nested retries would multiply.
            **fsspec.config.conf.get("s3", {}).get("config_kwargs", {}),
            **options.get("config_kwargs", {}),
        }
        fs = super().connect(url, options | {"config_kwargs": config})
        fs.retries = 1
        return fs

    async def get_range(self, fs: Any, path: str, start: int, stop: int, file: File) -> tuple[bytes, bool]:
        data, reply = await _get_range(fs, path, start, stop)
        return data, stamp_of(reply) == file.stamp and reply.get("ContentRange", "").endswith(f"/{file.size}")


async def _get_range(fs: Any, path: str, start: int, stop: int) -> tuple[bytes, dict[str, Any]]:
    """The bytes, and the reply's `ETag`, `LastModified` and `ContentRange`."""
    bucket, key, version = fs.split_path(path)
    extra = {**fs.req_kw, **({"VersionId": version} if version else {})}
    span = f"bytes={start}-{stop - 1}"
    prefixes = _prefixes.setdefault(fs, {})
    if not extra and prefixes.get(bucket, "") is not None:
        try:
            reply = await _send(fs, prefixes, bucket, key, span)
        except (AttributeError, TypeError):  # A client whose insides have changed.
            prefixes[bucket] = None
        else:
            if reply.status_code in (200, 206):
                modified = reply.headers.get("last-modified")
                return await reply.content, {
                    "ETag": reply.headers.get("etag"),
                    "LastModified": modified and email.utils.parsedate_to_datetime(modified),
                    "ContentRange": reply.headers.get("content-range", ""),
                }
            if reply.status_code in _REFUSALS:
                prefixes[bucket] = None
    reply = await fs._call_s3("get_object", Bucket=bucket, Key=key, Range=span, **extra)
    try:
        return await reply["Body"].read(), reply
    finally:
        reply["Body"].close()


async def _send(fs: Any, prefixes: dict[str, str | None], bucket: str, key: str, span: str) -> Any:
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest

    await fs.set_session()
    client = await fs.get_s3(bucket)
    prefix = prefixes.get(bucket)
    if prefix is None:
        url = await client.generate_presigned_url("get_object", Params={"Bucket": bucket, "Key": "k"})
        prefix = prefixes[bucket] = url.partition("?")[0].removesuffix("k")
    request = AWSRequest("GET", prefix + urllib.parse.quote(key), {"Range": span, "Accept-Encoding": "identity"})
    if not fs.anon and (credentials := client._get_credentials()) is not None:
        S3SigV4Auth(await credentials.get_frozen_credentials(), "s3", client.meta.region_name).add_auth(request)
    return await client._endpoint.http_session.send(request.prepare())
