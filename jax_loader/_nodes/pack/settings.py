"""The arguments of `Source.pack`, checked, and which budget each field is laid out in."""

from collections.abc import Iterable, Mapping
from typing import Any

from jax_loader._base.checks import one_of, whole_number
from jax_loader._base.columns import Indices, Kind
from jax_loader._base.errors import FieldError
from jax_loader._base.nesting import under_any
from jax_loader._nodes.pack.budgets import EVERY_FIELD as EVERY_FIELD
from jax_loader._nodes.pack.budgets import Budgets
from jax_loader._nodes.pack.targets import target_fields
from jax_loader._nodes.padding import Padding
from jax_loader._nodes.passes import Version
from jax_loader._plan.facts import Facts
from jax_loader._plan.graph import inputs, walk
from jax_loader._plan.node import Node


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
        targets: bool,
        version: Version,
    ) -> None:
        self.listed = {name for name, kind in (upstream.fields() or {}).items() if kind in ("text", "bytes")}
        self.padding = Padding(upstream, value, keep_ends and overlong == "truncate")
        hint = 'What pad calls truncate=True is overlong="truncate" here' if isinstance(overlong, bool) else ""
        self.overlong = one_of("overlong", overlong, ("error", "truncate", "split", "drop"), hint)
        self.window = whole_number("window", window, 1, 2**20)
        self.max_segments = None if max_segments is None else whole_number("max_segments", max_segments, 1, 2**31 - 1)
        self._budgets = Budgets("pack", length, self.padding.images, self.max_segments)
        budgets = self.budgets = self._budgets.widths
        self.widths, self.derived = tuple(budgets.values()), self._budgets.derived
        self.targets, self.version = bool(targets), version
        self.bos = None if bos is None else whole_number("bos", bos, 0, 2**31 - 1)
        self.concatenates = one_of("strategy", strategy, ("concat", "best_fit")) == "concat"
        self.concatenates &= list(budgets) == [EVERY_FIELD] and not self.padding.images and max_segments is None
        if self.concatenates and overlong not in ("error", "split"):
            raise ValueError(f'overlong={overlong!r} needs strategy="best_fit": "concat" carries long documents over')
        if overlong == "split" and (len(budgets) > 1 or self.padding.images):
            raise ValueError('With images or several budgets a record stays whole. Use overlong="truncate" or "drop"')
        if bos is not None and (self.widths[0] < 2 or not (self.concatenates or overlong == "split")):
            raise ValueError(
                'bos needs rows of 2 tokens or more, and strategy="concat" or overlong="split", since it marks a '
                "document that continues from an earlier row. To start every document with it, use tokenize(bos=)"
            )
        self.own_fields = [self.numbering(name) for name in budgets]
        self._made = {name for pair in self.own_fields for name in pair}
        self.fields(upstream)

    def __str__(self) -> str:
        """States store a digest of it, so a new setting appears only where it is used."""
        length = self.widths[0] if list(self.budgets) == [EVERY_FIELD] else self.budgets
        strategy = "concat" if self.concatenates else f"best_fit, overlong={self.overlong}"
        more = "".join(f", {name}={it}" for name in ("max_segments", "bos") if (it := getattr(self, name)) is not None)
        return f"pack({length}, {strategy}, window={self.window}{more}{', targets' * self.targets})"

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
        made = [name for pair in self.own_fields for name in pair]
        for own in target_fields("pack", known) if self.targets else ():
            made += own.targets, own.loss_mask
        listed: dict[str, Kind] = {name: "object" for name, kind in known.items() if kind != "number"}
        return {**known, **listed, **dict.fromkeys(made, "number")}

    def facts(self, upstream: Node) -> Facts:
        facts = self.padding.facts(upstream.facts())
        records = sum(step.length() or 0 for step in walk(upstream) if not inputs(step))
        return Facts(
            overlap="pack",
            repeats=True,
            splits=facts.splits,
            classes=facts.classes,
            fields=facts.with_every_field(images=None).fields,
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
        names = [name for name in names if name == budget or name not in self.derived] or names
        return [name for name in names if name == f"{budget}/tokens".lstrip("/")] or names

    def budget_of(self, name: str) -> int:
        return list(self.budgets).index(self._budgets.of(name)) if len(self.widths) > 1 else 0
