"""The arguments of `Source.pack`, checked, and which budget each field is laid out in."""

from collections.abc import Iterable, Mapping
from typing import Any

from jax_loader._base.checks import one_of, whole_number
from jax_loader._base.columns import Indices, Kind
from jax_loader._base.errors import FieldError
from jax_loader._base.nesting import by_field, is_under, under_any
from jax_loader._nodes.padding import Padding
from jax_loader._nodes.passes import Version
from jax_loader._plan.facts import Facts
from jax_loader._plan.graph import inputs, walk
from jax_loader._plan.node import Node

EVERY_FIELD = ""


class Packing:
    def __init__(
        self,
        upstream: Node,
        length: Any,
        strategy: str,
        overlong: str,
        window: int,
        max_segments: int | None,
        value: Any,
        bos: int | None,
        keep_ends: bool,
        version: Version,
    ) -> None:
        budgets = dict(sorted(by_field(length).items()))
        if not budgets:
            raise ValueError("pack needs a length, or a budget for at least one field")
        self.budgets = {name: whole_number("pack's length", size, 1, 2**31 - 1) for name, size in budgets.items()}
        self.widths, self.version = tuple(self.budgets.values()), version
        self.padding = Padding(upstream, value, keep_ends and overlong == "truncate")
        self.overlong = one_of("overlong", overlong, ("error", "truncate", "split", "drop"))
        self.window = whole_number("window", window, 1, 2**20)
        self.max_segments = None if max_segments is None else whole_number("max_segments", max_segments, 1, 2**31 - 1)
        self.bos = None if bos is None else whole_number("bos", bos, 0, 2**31 - 1)
        self.concatenates = one_of("strategy", strategy, ("concat", "best_fit")) == "concat"
        self.concatenates &= EVERY_FIELD in budgets and max_segments is None
        if self.concatenates and overlong not in ("error", "split"):
            raise ValueError(f'overlong={overlong!r} needs strategy="best_fit": "concat" carries long documents over')
        if overlong == "split" and len(budgets) > 1:
            raise ValueError('With several budgets a record stays whole. Use overlong="truncate" or "drop"')
        if bos is not None and (self.widths[0] < 2 or not (self.concatenates or overlong == "split")):
            raise ValueError('bos needs rows of 2 tokens or more that can continue a document: "concat", or "split"')
        self.own_fields = [self.numbering(name) for name in budgets]
        self._made = {name for pair in self.own_fields for name in pair}

    def __str__(self) -> str:
        """States store a digest of it, so a new setting appears only where it is used."""
        length = self.budgets.get(EVERY_FIELD, self.budgets)
        strategy = "concat" if self.concatenates else f"best_fit, overlong={self.overlong}"
        more = "".join(f", {name}={it}" for name in ("max_segments", "bos") if (it := getattr(self, name)) is not None)
        return f"pack({length}, {strategy}, window={self.window}{more})"

    @staticmethod
    def numbering(budget: str) -> tuple[str, str]:
        prefix = budget and budget + "_"
        return prefix + "segment_ids", prefix + "positions"

    def makes(self, name: str) -> bool:
        return name in self._made

    def check_names(self, names: Iterable[str]) -> None:
        if taken := list(filter(self.makes, names)):
            raise FieldError(
                f"pack makes the field {taken[0]!r}, which the records already have. Rename or drop theirs"
            )

    def fields(self, upstream: Node) -> Mapping[str, Kind] | None:
        known = upstream.fields()
        if known is None or "object" in known.values():
            return None
        return {**known, **{name: "number" for pair in self.own_fields for name in pair}}

    def facts(self, upstream: Node) -> Facts:
        facts = self.padding.facts(upstream.facts())
        records = sum(step.length() or 0 for step in walk(upstream) if not inputs(step))
        return Facts(
            overlap="pack",
            repeats=True,
            splits=facts.splits,
            classes=facts.classes,
            fields=facts.fields,
            padding=facts.padding,
            packed_records=records,
            chunk_rows=facts.chunk_rows,
        )

    def dropped(self, lengths: Indices) -> int:
        """How many of the documents with these lengths are left out."""
        return int((lengths > self.widths).any(1).sum()) if self.overlong == "drop" else 0

    def nothing_to_pack(self) -> ValueError:
        why = f' or, being longer than {max(self.widths):,} tokens, dropped by overlong="drop"'
        return ValueError(f"pack has no tokens: the documents are all empty{why * (self.overlong == 'drop')}")

    def candidates(self, budget: str, names: Iterable[str]) -> list[str]:
        """The fields that may give a budget its lengths. The first that holds sequences does."""
        names = under_any(names, [budget]) if budget else list(names)
        return [name for name in names if name == f"{budget}/tokens".lstrip("/")] or names

    def budget_of(self, name: str) -> int:
        """The only budget, or else a field's own, or the one whose name it extends, or the one in its own dict."""
        if len(self.budgets) == 1:
            return 0
        budgets, parent = list(self.budgets), name.rpartition("/")[0]
        for found in (
            sorted(budget for budget in budgets if is_under(name, budget))[-1:],
            [budget for budget in budgets if name.startswith(budget + "_")],
            [budget for budget in budgets if budget.rpartition("/")[0] == parent],
        ):
            if len(found) == 1:
                return budgets.index(found[0])
        raise FieldError(
            f"pack cannot tell which of {budgets} the field {name!r} goes with. Give it a budget too, pass "
            "max_segments= if it is one number for each record, or leave it out with .select"
        )
