"""Size limits and budgets."""

from dataclasses import dataclass

_GIB = 2**30


@dataclass(slots=True)
class Limits:
    """Limits on input and budgets for caches. Assign to change one: `jl.limits.image_pixels = 10**9`.

    Attributes:
        image_pixels: The most pixels that an image may declare. Checked before decoding.
        audio_samples: The most samples that a sound may declare, over all channels, or at 16 kHz if that is more.
        record_bytes: The largest record or file that is read as one value.
        unpacked_shard_bytes: The most that one compressed shard may unpack to.
        json_depth: The deepest nesting in a JSON value.
        rejected_in_a_row: Records that a stream's `filter` or `pack` may discard one after another.
        unpacked_cache_bytes: Disk kept for unpacked shards.
        block_cache_bytes: Memory kept for decoded row groups and remote blocks.
        prefetch_bytes: Memory that one loader's prefetched batches may hold. One batch is always allowed.
        open_files: Data files held open or mapped at once.
    """

    image_pixels: int = 250_000_000
    record_bytes: int = 2 * _GIB
    unpacked_shard_bytes: int = 64 * _GIB
    json_depth: int = 200
    rejected_in_a_row: int = 100_000
    unpacked_cache_bytes: int = 256 * _GIB
    block_cache_bytes: int = 2 * _GIB
    prefetch_bytes: int = 2 * _GIB
    open_files: int = 256
    audio_samples: int = 2**30


limits = Limits()


def beyond_limit(name: str, what: str, size: int) -> str:
    """The refusal for input of `size` that is past `limits.<name>`."""
    return f"{what} is {size:,}, past the limit of {getattr(limits, name):,}. Raise jl.limits.{name} to allow it"
