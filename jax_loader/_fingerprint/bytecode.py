"""Reads a function's bytecode: what it does, apart from its lines and comments, and how it uses each outer name."""

import bisect
import dis
import functools
import types
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax_loader._fingerprint.hashing import fingerprint


class Item(NamedTuple):
    """A subscript with a constant."""

    key: Any


# The attributes and constant subscripts that follow a name. `config.sizes["crop"]` is `("sizes", Item("crop"))`.
Path: TypeAlias = tuple[str | Item, ...]
ASSIGNED = "="  # Ends the path of something that is only assigned to, or counted up.
APPENDED = ">"  # Ends the path of something that is called with a mode for writing, as in `open(log, "a")`.
_FILLER = ("NOP", "EXTENDED_ARG", "RESUME", "PRECALL", "NOT_TAKEN")
_ATTRIBUTES, _CONSTANTS = ("LOAD_ATTR", "LOAD_METHOD"), ("LOAD_CONST", "LOAD_SMALL_INT")
_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


class Uses(NamedTuple):
    """Of a function, with the lambdas, comprehensions and generator expressions inside it."""

    digest: str
    globals: Mapping[str, Sequence[Path]]
    variables: Mapping[str, Sequence[Path]]  # Its arguments, its locals, and the variables of its closure.
    imports: Sequence[tuple[str, int]]  # Each module, and the dots before its name.
    attributes: frozenset[str]  # Of any object, and the names that it imports.


@functools.lru_cache(1024)
def uses_of(code: types.CodeType) -> Uses:
    outer: dict[str, list[Path]] = defaultdict(list)
    variables: dict[str, list[Path]] = defaultdict(list)
    imports, names = [], set[str]()
    for own in _with_nested(code):
        run = _instructions(own)
        names.update(it.argval for it in run if it.opname in (*_ATTRIBUTES, "IMPORT_FROM"))
        for at, instruction in enumerate(run):
            if instruction.opname in _GLOBALS:
                outer[instruction.argval].append(_path(run, at))
            elif instruction.opname == "IMPORT_NAME":
                imports.append((instruction.argval, run[at - 2].argval))
            elif "LOAD_FAST" in instruction.opname or instruction.opname.endswith(("LOAD_DEREF", "CLASSDEREF")):
                *others, last = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
                if own is code or last in own.co_freevars:
                    variables[last].append(_path(run, at))
                for name in others:  # From Python 3.13 on, one instruction may load two.
                    variables[name].append(())
    outer, variables = ({name: list(dict.fromkeys(own)) for name, own in it.items()} for it in (outer, variables))
    return Uses(_digest(code), outer, variables, imports, frozenset(names))


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(code) if instruction.opname not in _FILLER]


def _path(run: Sequence[dis.Instruction], start: int) -> Path:
    """What follows the name that is loaded at `start`."""
    path: list[str | Item] = []
    at = start + 1
    while at + 1 < len(run):
        if run[at].opname in _ATTRIBUTES:
            path.append(run[at].argval)
            at += 1
        elif run[at].opname in _CONSTANTS and (run[at + 1].opname == "BINARY_SUBSCR" or run[at + 1].argrepr == "[]"):
            path.append(Item(run[at].argval))
            at += 2
        else:
            break
    first, second, third = [*run[at : at + 3], run[-1], run[-1], run[-1]][:3]
    if first.opname == "STORE_ATTR":  # x.a = 1
        return *path, first.argval, ASSIGNED
    if first.opname == "COPY" and second.opname == "LOAD_ATTR":  # x.a += 1
        return *path, second.argval, ASSIGNED
    if first.opname.startswith("LOAD_") and not isinstance(first.argval, tuple):
        counts_up = second.argrepr == "+=" and third.opname.startswith("STORE_") and third.argval == run[start].argval
        if counts_up or second.opname == "STORE_SUBSCR" or second.opname == third.opname == "COPY":  # x[k] += 1
            return *path, ASSIGNED
    call = next((number for number in range(at, len(run)) if run[number].opname.startswith("CALL")), at)
    mode = run[min(call, len(run)) - 1]
    appends = mode.argrepr in ("'a'", "'ab'") and any(it.argval in ("write", "print") for it in run)
    return (*path, APPENDED) if appends and mode.opname == "LOAD_CONST" else tuple(path)


def _digest(code: types.CodeType) -> str:
    """Jumps go by instruction and constants by value, so a docstring or a line break changes nothing."""
    run = _instructions(code)
    offsets = [instruction.offset for instruction in run]

    def number(offset: int) -> int:
        return bisect.bisect_left(offsets, offset)

    def argument(instruction: dis.Instruction) -> Any:
        if instruction.opcode in dis.hasconst:
            return _constant(code.co_consts[instruction.arg or 0])
        return number(instruction.argval) if instruction.opcode in dis.hasjrel else repr(instruction.argval)

    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    handlers = [[number(offset) for offset in entry[:3]] for entry in entries]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return fingerprint(arguments, handlers, [(instruction.opname, argument(instruction)) for instruction in run])


def _constant(value: Any) -> Any:
    if isinstance(value, types.CodeType):
        return _digest(value)
    if isinstance(value, frozenset):
        return sorted(map(repr, map(_constant, value)))
    return tuple(map(_constant, value)) if isinstance(value, tuple) else ascii(value)
