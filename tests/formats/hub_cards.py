"""Repositories whose cards or CSV files decide their values, and a form in which to compare those with `datasets`."""

import datetime
import decimal
import json
from pathlib import Path

import numpy as np

from tests.formats.hub_files import DATA, lines, picture, write_files

VALUES = DATA / "hub_values.json"  # What `datasets` read, by benchmarks/hub_references.py.


def card(features=None, counts=None, **settings):
    """JSON is YAML too."""
    info = {"features": features} if features else {}
    info |= {"splits": [{"name": name, "num_examples": it} for name, it in counts.items()]} if counts else {}
    configs = {"configs": [{"config_name": "default", **settings}]} if settings else {}
    return {"README.md": f"---\n{json.dumps(configs | ({'dataset_info': info} if info else {}))}\n---\n"}


def feature(name, dtype):
    return {"name": name, "dtype": dtype}


def label(*names):
    return {"class_label": {"names": {str(at): name for at, name in enumerate(names)}}}


TEXT = "one\r\ntwo\r\n\r\nthree\n\n\n\n\nfour\rfive\n"
REPOSITORIES = {
    "answers": {
        "train.csv": "Question,answer,code,weight\nq1,12,    return 1,1.5\nq2,7, x ,2\nq3,3/4,NA,\nq4,5,,0.1\n",
        "test.csv": "Question,answer,code,weight\nq5,8,9,3\n",
    },
    "cells": {
        "a.csv": 'id,zip,flag,gap,money,dash,,id\n1,007,True,1,"1,000",-,x,5\n2,010,false,,"2,500",4,y,6\n,,,,,,,\n'
    },
    "options": card(data_files="a.csv", sep=";", skiprows=1, decimal=",", na_values=["?"], quotechar="'", comment="#")
    | {"a.csv": "a title\nx;y\n# remark\n1,5;'a;b'\n?;c\n"},
    "headless": card(data_files="a.tsv", header=None, quoting=3) | {"a.tsv": '"a\t1\nb"\t2\n'},
    "typed_csv": card([feature("x", "float32"), feature("label", label("pos", "neg")), feature("image", "image")])
    | {"a.csv": "x,label,image\n1,neg,pictures/a.dat\n2,pos,pictures/a.dat\n", "pictures/a.dat": picture(1)},
    "stars": {
        "README.md": card(data_files="a.csv")["README.md"].replace(
            '"default"', f'"default", "features": {json.dumps([feature("label", label("1", "2", "3"))])}'
        ),
        "a.csv": "label\n3\n1\n",
    },
    "typed_json": card(
        [
            feature("id", "string"),
            feature("small", "int8"),
            feature("real", "float32"),
            feature("count", "int64"),
            feature("day", "date32"),
            feature("when", "timestamp[s]"),
            feature("meta", "string"),
            feature("image", "image"),
            feature("label", label("pos", "neg")),
            {"name": "tags", "sequence": label("O", "B")},
            {"name": "ids", "list": "string"},
            {"name": "inner", "struct": [feature("kind", label("x", "y"))]},
            {"name": "objects", "list": [feature("kind", label("x", "y")), feature("name", "string")]},
        ]
    )
    | {
        "a.dat": picture(2),
        "a.jsonl": lines(
            *(
                {
                    "id": 7 + n,
                    "small": n,
                    "real": n,
                    "count": str(n),
                    "day": "2024-02-29",
                    "when": "2024-02-29 01:02:03",
                    "meta": {"a": n},
                    "image": "a.dat",
                    "label": ["neg", None][n],
                    "tags": ["B", "O"] * (1 - n),
                    "ids": [1, n],
                    "inner": {"kind": "xy"[n]},
                    "objects": [{"kind": "y", "name": n}],
                }
                for n in range(2)
            )
        ),
    },
    "member": card(data_files="a.json", field="data")
    | {"a.json": json.dumps({"version": 1, "data": [{"x": 1, "y": {"z": "a"}}, {"x": 2, "y": {"z": "b"}}]})},
    "one_object": {"a.json": json.dumps({"x": 1, "y": ["a", "b"]}, indent=2)},
    "strings": {"a.json": json.dumps(["a", "b"], indent=2)},
    "paragraphs": card(data_files="*.txt", sample_by="paragraph") | {"a.txt": TEXT, "b.txt": "six"},
    "documents": card(data_files="*.txt", sample_by="document") | {"a.txt": TEXT, "b.txt": "six"},
    "line_ends": card(data_files="*.txt", keep_linebreaks=True) | {"a.txt": TEXT, "b.txt": "six"},
}
WRITTEN_BY_DATASETS = ("every_saved", "every_pushed")
CASES = [*((name, "train") for name in (*REPOSITORIES, *WRITTEN_BY_DATASETS)), ("answers", "test")]


def write(root):
    for name, files in REPOSITORIES.items():
        write_files(root / name, files)
    return root


def folder(name, written):
    return DATA / "hub" / name if name in WRITTEN_BY_DATASETS else written / name


def comparable(record):
    """Every value in JSON's terms, under its path, so that nested and flat records are alike. Nulls are left out."""
    found = {}

    def add(path, places, value):
        if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
            value = value["bytes"] or Path(value["path"]).read_bytes()
        if isinstance(value, np.ndarray | np.generic):
            value = (value.astype(f"{value.dtype.kind}8[us]") if value.dtype.kind in "mM" else value).tolist()
        if isinstance(value, dict) and value:
            for key, member in value.items():
                add(f"{path}/{key}", places, member)
        elif isinstance(value, list) and value:
            for at, item in enumerate(value):
                add(path, f"{places}[{at}]", item)
        elif value is not None:
            found[path[1:] + places] = _plain(value)

    add("", "", record)
    return found


def _plain(value):
    if isinstance(value, decimal.Decimal):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, datetime.datetime):
        return f"at {value:%F %T.%f}"
    return value if isinstance(value, str | int | float | list | dict) else repr(value)
