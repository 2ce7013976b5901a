"""`targets=True`: the next token within each document, and the loss mask moved to match."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_loader._base.errors import FieldError

TOKEN_FIELDS = "tokens", "input_ids"
IGNORED_LABEL = -100  # Hugging Face's and PyTorch's losses skip it.


class TargetFields(NamedTuple):
    """The names of a field of tokens, and of those beside it. The records need not have the last two."""

    tokens: str
    targets: str
    loss_mask: str
    labels: str

    def made(self, document: Mapping[str, Any], start: int, stop: int, padding: Any) -> dict[str, np.ndarray]:
        """The targets and the mask for these of a document's tokens. Its last token has `padding`, and no loss."""
        following = slice(start + 1, stop + 1)
        tokens = document[self.tokens][following]
        if self.loss_mask in document:
            mask = document[self.loss_mask][following]
        elif self.labels in document:
            mask = document[self.labels][following] != IGNORED_LABEL
        else:
            mask = np.ones(len(tokens), bool)
        if len(tokens) < stop - start:
            tokens, mask = np.append(tokens, padding), np.append(mask, np.zeros(1, mask.dtype))
        return {self.targets: tokens, self.loss_mask: mask}


def target_fields(action: str, names: Collection[str]) -> list[TargetFields]:
    """One for each field of tokens among these names."""
    found = []
    for name in names:
        if (own := name.rpartition("/")[2]) in TOKEN_FIELDS:
            found.append(TargetFields(name, *(name.removesuffix(own) + it for it in TargetFields._fields[1:])))
    if not found:
        raise FieldError(f"{action}(targets=True) needs a field 'tokens' or 'input_ids', not {list(names)}. Rename one")
    made = [own.targets for own in found]
    if taken := [name for name in made if name in names or made.count(name) > 1]:
        raise FieldError(
            f"{action}(targets=True) makes the field {taken[0]!r}, which the records already have, or would get from "
            "both 'tokens' and 'input_ids'. Rename one"
        )
    return found
