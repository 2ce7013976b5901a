"""The one table that tells a file's format from its name, for the command line and for `read_huggingface`."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from jax_loader._formats.finding.data_files import suffix_of
from jax_loader._formats.folders import AUDIO, IMAGES, VIDEOS

NETCDF = r"\.(nc4?|cdf|netcdf)$"
_PACKED = r"(\.(gz|bz2|xz|zstd?))?$"
_NAMES_SAMPLED = 10_000


class Format(NamedTuple):
    name: str
    reader: str | None  # As in `jl.read_<reader>`, or `None` if nothing here reads it.
    hub_suffixes: str = ""  # The extensions by which `datasets` knows it.
    other_names: str = ""  # A regular expression, for names in lower case.

    @property
    def pattern(self) -> str:
        suffixes = self.hub_suffixes and rf"\.({'|'.join(self.hub_suffixes.split())}){_PACKED}"
        return "|".join(filter(None, (suffixes, self.other_names)))


# Of two formats in one folder, the earlier is the data, and the later its labels, notes or previews.
FORMATS = (
    Format("Lance", None, "lance"),
    Format("MDS", None, other_names=r"\.mds(\.\w+)?$"),
    Format("tar", "webdataset", "tar tgz", r"\.tzst$"),
    Format("ArrayRecord", "array_record", other_names=r"\.array_?record"),
    Format("TFRecord", "tfrecord", other_names=r"\.(tfrecords?|tfrec|record)\b|tfrecord|-\d{5}-of-\d{5}" + _PACKED),
    Format("Parquet", "parquet", "parquet", r"\.pq$"),
    Format("Arrow", "arrow", "arrow", r"\.(feather|ipc)$"),
    Format("HDF5", "hdf5", "h5 hdf5", r"\.(hdf|he5)$"),
    Format("NetCDF", "netcdf", other_names=NETCDF),
    Format("video", "videos", VIDEOS.suffixes),
    Format("image", "images", IMAGES.suffixes),
    Format("audio", "audio", AUDIO.suffixes),
    Format("NumPy", "numpy", other_names=r"\.np[yz]$"),
    Format("tokens", "tokens", other_names=r"\.(bin|idx)$"),
    Format("CSV", "manifest", "csv tsv"),
    Format("JSON", "manifest", "jsonl ndjson"),
    Format("text", "text", "txt"),
    Format("JSON", "coco", "json"),
    Format("Vortex", None, "vortex"),
    Format("CoNLL", None, "conll conllu"),
    Format("FASTA", None, "fa fasta fna faa fq fastq"),
    Format("NIfTI", None, "nii"),
    Format("PDF", None, "pdf"),
    Format("XML", None, "xml"),
)
_ON_THE_HUB = {f".{suffix}": it.name for it in FORMATS for suffix in it.hub_suffixes.split()}


def hub_format(name: str) -> str | None:
    """The format as which `datasets` would read this file."""
    return _ON_THE_HUB.get(suffix_of(name))


def main_format(names: Sequence[str]) -> Format | None:
    """The first format that has a tenth as many of these files as the commonest."""
    endings = Counter(name.rpartition("/")[2].lower() for name in names[:: 1 + len(names) // _NAMES_SAMPLED])
    counts: Counter[str] = Counter()
    for it in FORMATS:
        matches = re.compile(it.pattern).search
        counts[it.reader or it.name] += sum(count for name, count in endings.items() if matches(name))
    most = max(counts.values())
    return next((it for it in FORMATS if 10 * counts[it.reader or it.name] >= most > 0), None)


def unsupported(name: str, location: str) -> str:
    """What to tell a user whose data is in the format called `name`."""
    reader = next(it.reader for it in FORMATS if it.name == name)
    call = "jl.from_xarray" if reader == "netcdf" else f"jl.read_{reader}"
    advice = f"Read it with {call}" if reader else "Convert it to Parquet, or pass its own reader to jl.from_sequence"
    return f"{location} holds {name} data, which this reader does not read. {advice}"
