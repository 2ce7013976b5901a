"""Finds an ArrayRecord file's chunks, and surveys their records."""

from __future__ import annotations

import array
import contextlib
import functools

import numpy as np

from jax_loader._base.errors import BadRecord, LoaderError
from jax_loader._base.limits import limits
from jax_loader._formats.array_record_decoders import Decoder
from jax_loader._formats.array_record_layout import chunks, footer_offset, last_bytes
from jax_loader._formats.checksums import crc32c
from jax_loader._formats.example_schema import Survey
from jax_loader._storage.files import FileSet
from jax_loader._storage.index import Found
from jax_loader._storage.strings import Strings

NO_CHECKSUM = -1


def scan_array_record(raw: bool, files: FileSet, number: int) -> Found:
    """A chunk that stores one record verbatim gets its CRC-32C in `checksums`, once the library has verified it.

    Such a record is then read from its place with one copy, where the library makes several.
    """
    shown, read = files.path(number), functools.partial(files.read, number)
    footer = footer_offset(read, files.size(number), shown)
    decoder = Decoder(files, number, None if files.local else read(footer))
    window, survey = files.window(number), Survey(shown)
    found, records = array.array("q"), 0
    for chunk in chunks(window, footer, shown):
        checksum = NO_CHECKSUM
        if not raw and chunk.decoded_bytes <= limits.record_bytes:
            verbatim = chunk.records == 1 and decoder.uncompressed
            data = window.at(chunk.start, chunk.stop - chunk.start) if verbatim or not files.local else b""
            with contextlib.suppress(BadRecord):  # It is reported when it is read.
                for record in decoder.decode(chunk, records, None if files.local else data):
                    survey.add(record)
                    if verbatim and last_bytes(data, chunk.start, len(record)) == record:
                        checksum = crc32c()(record)
        found.extend((*chunk, checksum))
        records += chunk.records
    starts, stops, counts, sizes, checksums = np.frombuffer(found, np.int64).reshape(-1, 5).T
    group_size = int(counts.max(initial=1))
    if records != decoder.records or (counts[:-1] != group_size).any():
        raise LoaderError(f"{shown} is damaged: its chunks do not match its footer. Copy it again")
    scalars = {"records": records, "group_size": group_size, "footer": footer}
    return {name: np.array([value]) for name, value in scalars.items()} | {
        "starts": starts,
        "stops": stops,
        "sizes": sizes,
        "checksums": checksums,
        "survey": Strings.of([survey.to_json()]),
    }
