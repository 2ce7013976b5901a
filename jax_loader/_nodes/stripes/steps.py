"""`mix` and `pack` over striped sources. Each stripe mixes and packs its own records, so its rows stay on one host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

from jax_loader._base.reporting import warn
from jax_loader._nodes.exclude import Exclude
from jax_loader._nodes.mix.node import Mix
from jax_loader._nodes.pack.settings import Packing
from jax_loader._nodes.pack.stream import Pack
from jax_loader._nodes.shuffle import Shuffle
from jax_loader._nodes.stripes.exclude import excluding
from jax_loader._nodes.stripes.node import Striped
from jax_loader._nodes.stripes.share import Share
from jax_loader._plan.graph import inputs
from jax_loader._plan.node import Node
from jax_loader._plan.permutation import Stripes
from jax_loader._plan.stage import split_stages, with_stages


def packed(upstream: Node, packing: Packing) -> Node:
    if (stripes := upstream.facts().stripes) is None:
        return Pack(upstream, packing)
    if (chains := _own_chains(upstream, stripes)) is None:
        _warn_of_loss("pack", upstream)
        return Pack(upstream, packing)
    return Striped([Pack(own, packing) for own in chains], stripes)


def mixed(sources: Mapping[str, Node], weights: Any, unify_classes: bool) -> Node:
    whole = Mix(sources, weights, unify_classes)
    if not (layouts := {node.facts().stripes for node in sources.values()} - {None}):
        return whole
    stripes = cast(Stripes, layouts.pop())
    if layouts:
        raise ValueError(
            "mix's sources are striped in different ways. Give every shuffle the same batch_size and stripes"
        )
    chains, in_turn = {}, functools.partial(_round_robin, stripes)
    for name, node in sources.items():
        if (own := _own_chains(node, stripes) or _for_each_stripe(node, in_turn)) is None:
            _warn_of_loss("mix", node)
            return whole
        chains[name] = own
    # A schedule counts the rows of all stripes together.
    schedule = {-(-row // stripes.number): dict(zip(whole.children, own, strict=True)) for row, own in whole.tunables}
    each = ({name: own[at] for name, own in chains.items()} for at in range(stripes.number))
    return Striped([Mix(own, schedule, unify_classes) for own in each], stripes)


def _own_chains(node: Node, stripes: Stripes) -> list[Node] | None:
    """A chain for each stripe, if the node's rows are in these stripes."""
    return _for_each_stripe(node, functools.partial(_own_rows, stripes))


def _own_rows(stripes: Stripes, top: Node) -> list[Node] | None:
    if top.traits.striped:
        return inputs(top)
    if not top.traits.permutes or top.facts().stripes is None or (top.length() or 0) < stripes.number:
        return None
    shuffle = cast(Shuffle, top).in_turns()
    return [Share(shuffle, at, stripes.number, by_epoch=True) for at in range(stripes.number)]


def _round_robin(stripes: Stripes, top: Node) -> list[Node] | None:
    """Any other indexed source gives its rows to the stripes in turn."""
    if not top.indexed or top.facts().run > 1:
        return None
    return [Share(top, at, stripes.number, by_epoch=False) for at in range(stripes.number)]


def _for_each_stripe(node: Node, divided: Callable[[Node], list[Node] | None]) -> list[Node] | None:
    """The chain's last steps that take rows one by one, after each part of what comes before them."""
    stages, top = split_stages(node)
    if top.traits.excludes:
        parts = _for_each_stripe(cast(Exclude, top).upstream, divided)
        parts = parts and excluding(cast(Exclude, top), parts)
    else:
        parts = divided(top)
    return parts and [with_stages(own, stages) for own in parts]


def _warn_of_loss(step: str, node: Node) -> None:
    if (node.length() or 2**62) >= 1024:
        warn(
            f"{step} cannot keep its stripes after {split_stages(node)[1].label()}, so several hosts would each fetch "
            f"all the data. Between shuffle and {step}, use only exclude and steps that change single rows, such as map"
        )
