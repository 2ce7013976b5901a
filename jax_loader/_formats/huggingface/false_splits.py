"""Corrects the Hub's conventions, which take any `train` or `test` in a path for a split."""

from collections import Counter

from jax_loader._formats.finding.split_names import TRAIN, Mention, mention_in, splits_in
from jax_loader._formats.huggingface.repository import Config
from jax_loader._formats.recognition import hub_format

_ON_THE_HUB = {"dev": "validation", "eval": "test"}


def corrected_splits(config: Config, format_: str, *, media: bool) -> dict[str, list[int]]:
    if config.card.patterns:
        return config.splits
    if (media or format_ == "text") and _are_everyday_words(config, format_, media):
        return {TRAIN: config.everything()}
    uses = Counter(at for own in config.splits.values() for at in own)
    owners = {at: _owner(config.files.names[at]) for at, count in uses.items() if count > 1}
    owners = {at: split for at, split in owners.items() if split in config.splits}
    return {split: [at for at in own if owners.get(at, split) == split] for split, own in config.splits.items()}


def _owner(name: str) -> str | None:
    """The outermost word counts, so `test/train/1.png` is a held-out photo of a train."""
    mentions = [mention for _, mention in _mentions(name)]
    # A name such as `train_test_split` tells nothing, unless no other does.
    telling = [mention for mention in mentions if not any(map(mention_in, mention.rest))] or mentions[-1:]
    return _ON_THE_HUB.get(telling[0].split, telling[0].split) if telling else None


def _mentions(name: str) -> list[tuple[str, Mention]]:
    return [(part, mention) for part in name.split("/") if (mention := mention_in(part))]


def _are_everyday_words(config: Config, format_: str, media: bool) -> bool:
    """As in `toy train.png`, or in a class `train` beside `bus`."""
    names = list(config.files.names)
    data = [at for at in config.everything() if hub_format(names[at]) == format_]
    chosen = {at for own in config.splits.values() for at in own}.intersection(data)
    if len(chosen) == len(data) and not any(" " in names[at] for at in chosen):
        return False
    mentions = {at: _mentions(names[at]) for at in chosen}
    meant = {at for at in chosen if any(" " not in part or not it.rest for part, it in mentions[at])}
    depths = {names[at].count("/") for at in chosen}
    others = [at for at in data if at not in meant and names[at].count("/") in depths]
    if not others or (meant and not media) or splits_in(config.files.subset(data), media=True):
        return False
    plain = {it.split for at in meant for _, it in mentions[at] if not it.rest}
    # A folder called `test` is held out. A few pictures beside a folder called `train` illustrate the card.
    return not plain or (plain == {TRAIN} and 10 * len(others) >= len(meant))
