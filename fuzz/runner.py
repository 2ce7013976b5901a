"""What the fuzzing scripts share."""

import sys
import tempfile
import warnings
from pathlib import Path

import atheris

SCRATCH = Path(tempfile.mkdtemp(prefix="jax-loader-fuzz-"))


def fuzz(script, targets):
    """Runs the target that the command line names. `script` holds a `NAME_seeds` function for each."""
    named = {target.__name__: target for target in targets}
    if len(sys.argv) < 2 or sys.argv[1] not in named:
        sys.exit(f"{script['__doc__']}\nTargets: {', '.join(named)}")
    warnings.simplefilter("ignore")
    (corpus := SCRATCH / "corpus").mkdir()
    for number, seed in enumerate(script[f"{sys.argv[1]}_seeds"]()):
        (corpus / str(number)).write_bytes(seed)
    flags = ["-timeout=5", "-malloc_limit_mb=1024", "-max_len=8192", f"-artifact_prefix={SCRATCH}/", *sys.argv[2:]]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], named[sys.argv[1]])
    atheris.Fuzz()
