"""Exact selection and ordering in many groups at once, in a number of tensor calls that does not depend on how many."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lastseen_core.units import INT64_MAX, INT64_MIN

_DIGIT_BITS = 8


def lowest(groups: Tensor, quotas: Tensor, keys: Sequence[Tensor]) -> Tensor:
    """The places of the `quotas[g]` lowest members of each group `g`, by int64 `keys` that together never tie.

    A radix select: each pass counts the members by the leading digit of their key's range, takes the digits that fit
    the quota whole, and goes on with only the digit that straddles it.
    """
    active = (quotas > 0)[groups].nonzero().flatten()
    taken, digits = [active[:0]], 1 << _DIGIT_BITS
    for key in keys:
        while len(active):
            group, value = groups[active], key[active]
            low = torch.full_like(quotas, INT64_MAX).scatter_reduce_(0, group, value, "amin")
            high = torch.full_like(quotas, INT64_MIN).scatter_reduce_(0, group, value, "amax")
            if key is not keys[-1] and not bool((low < high).any()):
                break
            half_range = ((high >> 1) - (low >> 1)).clamp_(min=0)
            shift = (torch.frexp(half_range.double())[1].long() + 2 - _DIGIT_BITS).clamp_(min=0)
            digit = (value >> shift[group]).sub_((low >> shift)[group])
            counts = torch.bincount(group * digits + digit, minlength=len(quotas) * digits).view(-1, digits)
            fits = counts.cumsum(1) <= quotas[:, None]
            quotas = quotas - (counts * fits).sum(1)
            digit -= fits.sum(1)[group]
            taken.append(active[digit < 0])
            active = active[(digit == 0) & (quotas > 0)[group]]
    return torch.cat(taken)


def ordered(keys: Sequence[Tensor]) -> Tensor:
    """The permutation that sorts by `keys`, the first being the most significant."""
    order = keys[-1].argsort(stable=True)
    for key in reversed(keys[:-1]):
        order = order[key[order].argsort(stable=True)]
    return order
