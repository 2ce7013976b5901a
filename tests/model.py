"""The stream in plain Python, a row at a time. It shares no code with the package, so it also pins the frozen order."""

import hashlib
import itertools
import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

import jax_loader as jl

WORD = 2**32


def threefry(key, value):
    keys = [key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA]
    a, b = (value[0] + keys[0]) % WORD, (value[1] + keys[1]) % WORD
    for turn in range(20):
        bits = (13, 15, 26, 6, 17, 29, 16, 24)[turn % 8]
        a = (a + b) % WORD
        b = (b * 2**bits % WORD + b // 2 ** (32 - bits)) ^ a
        if turn % 4 == 3:
            n = turn // 4 + 1
            a, b = (a + keys[n % 3]) % WORD, (b + keys[(n + 1) % 3] + n) % WORD
    return a, b


def key_for(seed, purpose, epoch=None):
    salt = int.from_bytes(hashlib.blake2s(purpose.encode(), digest_size=8).digest(), "big")
    key = threefry(divmod(seed, WORD), divmod(salt, WORD))
    return key if epoch is None else threefry(key, divmod(epoch, WORD))


def murmur(word):
    word = (word ^ word >> 16) * 0x85EBCA6B % WORD
    word = (word ^ word >> 13) * 0xC2B2AE35 % WORD
    return word ^ word >> 16


def permuted(index, size, key):
    if size <= 256:
        return sorted(range(size), key=lambda item: threefry(key, (0, item))[0])[index]
    columns = 2 ** ((size - 1).bit_length() // 2)
    rows, keys = -(-size // columns), [threefry(key, (0, turn))[0] for turn in range(8)]
    while True:
        row, column = divmod(index, columns)
        for turn in range(0, 8, 2):
            row = (row + murmur(column ^ keys[turn]) // 2) % rows
            column = (column + murmur(row ^ keys[turn + 1])) % columns
        if (index := row * columns + column) < size:
            return index


def order(size, key):
    return [permuted(index, size, key) for index in range(size)]


@dataclass
class Model:
    """A source, and `epoch(seed, path, number)`: an iterator over that epoch's values of "x"."""

    source: jl.Source
    epoch: object
    text: str
    length: int | None = None
    indexed: bool = False
    endless: bool = False
    shuffled: bool = False
    random: bool = False
    chain: tuple = ()

    def __repr__(self):
        return self.text

    def forever(self, seed, path):
        return itertools.chain.from_iterable(self.epoch(seed, path, number) for number in itertools.count())

    def then(self, kind, source, epoch, detail="", **changes):
        fields = {**vars(self), "source": source, "epoch": epoch, "chain": (*self.chain, kind), **changes}
        return Model(**{**fields, "text": f"{self.text}.{kind}({detail})"})

    def name(self, kind):
        return kind + (str(self.chain.count(kind) + 1) if kind in self.chain else "")


def leaf(kind, count, start):
    values = range(start, start + count)

    def step(at):
        if at == count:
            raise StopIteration
        return {"x": start + at}, at + 1

    def chunked(at):
        return {"x": start + at + np.arange(3)}, at + 3

    source, indexed, length = {
        "arrays": lambda: (jl.from_arrays({"x": np.array(values)}), True, count),
        "sequence": lambda: (jl.from_sequence([{"x": x} for x in values]), True, count),
        "step": lambda: (jl.from_step(lambda key: 0, step), False, None),
        "chunked": lambda: (jl.from_step(lambda key: 0, chunked, length=count, chunk=3), False, count),
        "iterable": lambda: (jl.from_iterable(lambda seed: ({"x": x} for x in values)), False, None),
    }[kind]()
    return Model(source, lambda *_: iter(values), f"{kind}({count})", length, indexed)


def uneven(start):
    """Each epoch has a length of its own, from 8 to 12."""

    def epoch(seed, path, number):
        return iter(range(start, start + 8 + (key_for(seed, path + "from_iterable", number)[0] >> 1) % 5))

    return Model(jl.from_iterable(lambda seed: ({"x": start + x} for x in range(8 + seed % 5))), epoch, "uneven")


def shuffle(inner):
    def epoch(seed, path, number):
        values = list(inner.epoch(seed, path, number))
        return (values[at] for at in order(len(values), key_for(seed, path + inner.name("shuffle"), number)))

    return inner.then("shuffle", inner.source.shuffle(), epoch, shuffled=True)


def mapped(inner):
    source = inner.source.map(lambda record: {"x": (record["x"] * 3 + 1) % 100_003})
    return inner.then("map", source, lambda *at: ((x * 3 + 1) % 100_003 for x in inner.epoch(*at)))


def random_mapped(inner):
    def epoch(seed, path, number):
        high, low = key_for(seed, path + inner.name("random_map"))
        for offset, x in enumerate(inner.epoch(seed, path, number)):
            philox = np.random.Philox(key=high * WORD + low, counter=[0, 0, offset, number])
            yield x + int(np.random.Generator(philox).integers(1000))

    source = inner.source.random_map(lambda record, rng: {"x": record["x"] + int(rng.integers(1000))})
    return inner.then("random_map", source, epoch, random=True)


def filtered(inner):
    source = inner.source.filter(lambda record: record["x"] % 4 != 3)
    indexed = inner.indexed and not inner.shuffled
    length = sum(x % 4 != 3 for x in inner.epoch(0, "", 0)) if indexed else None
    return inner.then(
        "filter", source, lambda *at: (x for x in inner.epoch(*at) if x % 4 != 3), indexed=indexed, length=length
    )


def sliced(inner):
    length = len(range(inner.length)[::-2])
    return inner.then("slice", inner.source[::-2], lambda *at: iter(list(inner.epoch(*at))[::-2]), length=length)


def taken(inner, count):
    def epoch(seed, path, number):
        if inner.length is None:
            return itertools.islice(inner.forever(seed, path), number * count, (number + 1) * count)
        return itertools.islice(inner.epoch(seed, path, number), count)

    length = min(count, inner.length or count)
    return inner.then("take", inner.source.take(count), epoch, count, length=length, endless=False)


def combined(kind, children, source, epoch, **facts):
    indexed = kind != "mix" and all(child.indexed for child in children)
    flags = {flag: any(getattr(child, flag) for child in children) for flag in ("shuffled", "random")}
    return Model(source, epoch, f"{kind}{children}", indexed=indexed, **flags, **facts)


def concatenated(children):
    def epoch(seed, path, number):
        return itertools.chain(*(child.epoch(seed, f"{path}{at}/", number) for at, child in enumerate(children)))

    lengths = [child.length for child in children]
    source = jl.concat([child.source for child in children])
    return combined("concat", children, source, epoch, length=None if None in lengths else sum(lengths))


def zipped(left, right):
    def epoch(seed, path, number):
        pairs = zip(left.epoch(seed, path + "a/", number), right.epoch(seed, path + "b/", number), strict=True)
        return ((7 * a + b) % 100_003 for a, b in pairs)

    source = jl.zip({"b": right.source, "a": left.source}).map(lambda r: {"x": (7 * r["a/x"] + r["b/x"]) % 100_003})
    return combined("zip", [left, right], source, epoch, length=left.length, endless=left.endless, chain=("map",))


def blend(streams, weights):
    """`streams` are endless iterators. Each fork gives its left half the rounded share of the rows so far."""
    if len(streams) == 1:
        yield from streams[0]
    half = len(streams) // 2
    left, right = blend(streams[:half], weights[:half]), blend(streams[half:], weights[half:])
    share = Fraction(round(sum(weights[:half]) / sum(weights) * 2**64), 2**64)
    for row in itertools.count():
        due = math.floor((row + 1) * share + Fraction(1, 2)) > math.floor(row * share + Fraction(1, 2))
        yield next(left if due else right)


def mixed(children, schedule):
    names = "abcde"[: len(children)]

    def epoch(seed, path, number):
        streams = [child.forever(seed, f"{path}{name}/") for name, child in zip(names, children, strict=True)]
        for start, stop in itertools.pairwise([*sorted(schedule), None]):
            used = [at for at, weight in enumerate(schedule[start]) if weight]
            shares = [Fraction(schedule[start][at] / sum(schedule[start])) for at in used]
            yield from itertools.islice(blend([streams[at] for at in used], shares), stop and stop - start)

    weights = {row: dict(zip(names, own, strict=True)) for row, own in schedule.items()}
    source = jl.mix({name: child.source for name, child in zip(names, children, strict=True)}, weights)
    model = combined("mix", children, source, epoch, endless=True)
    model.text += f" by {schedule}"
    return model


def batches(model, seed, size, policy):
    """(values, epoch, offset): each batch's real rows, and the place after it."""
    if policy == "fill":
        places = (
            (x, number, offset)
            for number in itertools.count()
            for offset, x in enumerate(model.epoch(seed, "", number))
        )
        rows = [next(places)]
        while True:
            rows = [rows[-1], *itertools.islice(places, size)]
            yield [x for x, _, _ in rows[:-1]], *rows[-1][1:]
    for number in itertools.count():
        values = list(model.epoch(seed, "", number))
        end = len(values) - len(values) % size if policy == "drop" else len(values)
        for start in range(0, end, size):
            yield values[start : start + size], *((number, start + size) if start + size < end else (number + 1, 0))


def at_indices(inner, rng):
    indices = [rng.randrange(-inner.length, inner.length) for _ in range(rng.randint(1, 12))]

    def epoch(*at):
        return iter(np.array(list(inner.epoch(*at)))[indices].tolist())

    return inner.then("indices", inner.source[indices], epoch, indices, length=len(indices))


def exploded(inner):
    def parts(x):
        return [x + 7 * at for at in range(1 + x % 3)]

    def epoch(*at):
        return (part + parent for parent, x in enumerate(inner.epoch(*at)) for part in parts(x))

    source = inner.source.map(lambda r: {"all": {"x": parts(int(r["x"]))}}).explode("all")
    source = source.map(lambda r: {"x": r["all"]["x"] + r["parent"]})
    return inner.then("explode", source, epoch, length=len(list(epoch(0, "", 0))))


def windowed(inner, rng):
    """Runs are of equal `x // 4`."""
    offsets, stride = rng.sample(range(-2, 3), rng.randint(1, 3)), rng.randint(1, 3)

    def epoch(*at):
        for _, run in itertools.groupby(inner.epoch(*at), lambda x: x // 4):
            run = list(run)
            rows = range(len(run)) if edge == "repeat" else range(-min(0, *offsets), len(run) - max(0, *offsets))
            for row in rows[::stride]:
                asked = np.array(offsets) + row
                valid = (asked >= 0) & (asked < len(run))
                yield int(np.take(run, asked, mode="clip") @ (weights * valid + 1)) % 100_003

    weights, edge = np.arange(1, len(offsets) + 1), rng.choice(["drop", "repeat"])
    edge = edge if list(epoch(0, "", 0)) else "repeat"
    source = inner.source.map(lambda r: {"x": r["x"], "run": r["x"] // 4})
    source = source.window({"x": offsets}, stride=stride, by="run", edge=edge, cross_boundaries=True)
    source = source.map(lambda r: {"x": r["x"] @ (weights * r.get("x_valid", True) + 1) % 100_003})
    return inner.then("window", source, epoch, (offsets, stride, edge), length=len(list(epoch(0, "", 0))))


def grouped(inner, size):
    """Shuffled runs of equal `x % 2`, with the remainders repeated."""

    def epoch(seed, path, number):
        values, key, runs = (
            list(inner.epoch(seed, path, number)),
            key_for(seed, path + inner.name("shuffle"), number),
            [],
        )
        for side, value in enumerate(sorted({x % 2 for x in values})):
            own = [x for x in values if x % 2 == value]
            own = [own[at] for at in order(len(own), threefry(threefry(key, (1, 0)), (0, side)))]
            runs += np.resize(own, (-(-len(own) // size), size)).tolist()
        return (x for at in order(len(runs), key) for x in runs[at])

    source = inner.source.map(lambda r: {"x": r["x"], "side": r["x"] % 2}).shuffle()
    source = source.group("side", size, remainder="repeat", keep_runs=False).select("x")
    return inner.then("group", source, epoch, size, length=len(list(epoch(0, "", 0))), shuffled=True)


def sampled(inner, rng):
    weights = [Fraction(rng.choice([0, 1, 2, 5])) for _ in range(inner.length - 1)] + [Fraction(3)]
    own = [weight * len(weights) / sum(weights) for weight in weights]
    alias, heavy = list(range(len(own))), [at for at, share in enumerate(own) if share >= 1]
    for slot in [at for at, share in enumerate(own) if share < 1]:
        while own[slot] < 1 and alias[slot] == slot:
            alias[slot] = heavy[0]
            own[heavy[0]] -= 1 - own[slot]
            if own[heavy[0]] < 1:
                slot = heavy.pop(0)

    def epoch(seed, path, number):
        values, (high, low) = list(inner.epoch(seed, path, 0)), key_for(seed, path + inner.name("sample"))
        bits = np.random.Philox(key=high * WORD + low)
        while True:
            slot, coin = bits.random_raw(2).tolist()
            slot %= len(own)
            yield values[slot if Fraction(coin, 2**64) < own[slot] else alias[slot]]

    source = inner.source.sample([float(weight) for weight in weights])
    return inner.then("sample", source, epoch, weights, length=None, indexed=False, endless=True, shuffled=True)
