"""Check on this machine's own hardware that batches are exact.

Prints versions and devices, then runs each check on the GPU where there is one. The exit status is 1 if any fails.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
from typing import Any

import jax

from jax_loader._base.cores import usable_cores
from jax_loader._cli.doctor_checks import CHECKS, Skipped
from jax_loader._cli.printing import add_json_option, print_facts, print_json

_PACKAGES = (
    "jax-loader",
    "jax",
    "jaxlib",
    "nvidia-dali-cuda120",
    "nvidia-dali-cuda130",
    "orbax-checkpoint",
    "flax",
    "numpy",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    versions = {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}}
    devices = [f"{device} ({device.device_kind})" for device in jax.local_devices()]
    if not args.json:
        print_facts(versions | {"devices": ", ".join(devices), "usable cores": usable_cores()})
        print()
    results = []
    for name, check in CHECKS.items():
        results.append(result := {"check": name, **_outcome(check)})
        if not args.json:
            print_facts({f"{result['status']:<7}": f"{name}: {result['detail']}"})
    if args.json:
        print_json({"versions": versions, "devices": devices, "cores": usable_cores(), "checks": results})
    return int(any(result["status"] == "FAILED" for result in results))


def _outcome(check: Any) -> dict[str, str]:
    try:
        return {"status": "ok", "detail": check()}
    except Skipped as reason:
        return {"status": "skipped", "detail": str(reason)}
    except Exception as error:
        return {"status": "FAILED", "detail": str(error) or type(error).__name__}


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
