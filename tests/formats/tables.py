"""Reads records as plain Python values, to compare them with what other libraries give."""

import numpy as np

from jax_loader._base.columns import to_records


def plain(value):
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return "nan" if value != value else value


def records(source):
    return [plain(source[index]) for index in range(len(source))]


def rows(reader, wanted=None):
    """Every record of a reader, read in one shuffled call and put back in order."""
    order = np.random.default_rng(0).permutation(len(reader))
    found = to_records(reader.read(order, wanted), len(order))
    return [plain(found[at]) for at in np.argsort(order)]


def flat_rows(table):
    """The rows that pyarrow gives, under our names for the members of structs."""

    def items(record, type_, prefix):
        for field in type_:
            value = None if record is None else record[field.name]
            if not str(field.type).startswith("struct"):
                yield prefix + field.name, plain(value)
            elif field.type.names == ["bytes", "path"]:
                yield prefix + field.name, value["bytes"]
            else:
                yield from items(value, field.type, f"{prefix}{field.name}/")

    return [dict(items(record, table.schema, "")) for record in table.to_pylist()]
