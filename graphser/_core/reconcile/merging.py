"""Merges a dict, list or plain object that an override changes with the saved one, item by item.

An argument often ends up in a holder beside other things, such as a configuration that the user has edited
since, or a trained weight. Those stay as they were saved.
"""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Collection
from typing import Any

from graphser._core.capture.argument_snapshot import is_plain_object
from graphser._core.capture.describing import Describer
from graphser._core.reconcile.comparison import Comparison, Difference
from graphser._core.restore.patches import Agreement
from graphser.graph.terms import ATOMS

_DEEPEST = 6  # holders within holders


def items_of(holder: Any) -> dict[Any, Any] | None:
    """Return the items of a holder by key, index or attribute, or None if it is not one."""
    if type(holder) is list:
        return dict(enumerate(holder))
    if type(holder) in (dict, OrderedDict, defaultdict):
        return holder if ATOMS.issuperset(map(type, holder)) else None
    return vars(holder) if is_plain_object(holder) else None


def find_agreement(
    comparison: Comparison, holders: tuple[Any, Any, Any], given: Collection[int], depth: int = 0
) -> Agreement | None:
    """Compare one holder as the new call, the saved call and the saved call under another seed made it.

    Return None if it is to be replaced whole, as one of the caller's own, with its id in `given`, is.
    """
    new, old, other_seed = map(items_of, holders)
    if new is None or old is None or other_seed is None or len(set(map(type, holders))) > 1:
        return None
    is_resized_list = type(holders[0]) is list and len(new) != len(old)
    if is_resized_list or id(holders[0]) in given or depth > _DEEPEST:
        return None
    agreement = Agreement(old_keys=set(old))
    for key in new.keys() & old.keys() & other_seed.keys():
        items = new[key], old[key], other_seed[key]
        difference = comparison.difference_of_values(*items)
        if difference in (Difference.NONE, Difference.PERHAPS):
            agreement.same.add(key)
            agreement.has_random_arrays |= difference is Difference.PERHAPS and hasattr(new[key], "shape")
        elif inner := find_agreement(comparison, items, given, depth + 1):
            agreement.within[key] = inner
            agreement.has_random_arrays |= inner.has_random_arrays
    return agreement


class Merger:
    """Merges the holders of one load. Each new holder that it puts together is added to `copies`."""

    def __init__(self, nodes: dict[str, Any], copies: list[Any]) -> None:
        self.merged: dict[int, Any] = {}  # by the id of the constructor's holder, so that sharing holds
        self._copies = copies
        self._describer = Describer(nodes)

    def merge(self, saved: Any, new: Any, agreement: Agreement) -> Any:
        """Return `new`, or a copy of it with saved items. It is never edited, since it may be a global."""
        if id(new) not in self.merged:
            self.merged[id(new)] = self._merge(saved, new, agreement)
        return self.merged[id(new)]

    def _merge(self, saved: Any, new: Any, agreement: Agreement) -> Any:
        saved_items, new_items = items_of(saved), items_of(new)
        if saved_items is None or new_items is None or type(saved) is not type(new):
            return new
        if type(new) is list and len(saved) != len(new):
            return new
        items = {}
        for key, item in new_items.items():
            if key in agreement.within and key in saved_items:
                items[key] = self.merge(saved_items[key], item, agreement.within[key])
            elif key not in agreement.same:
                items[key] = item
            elif key in saved_items:  # otherwise the user has deleted it
                is_edited = self._describer.value(saved_items[key]) != self._describer.value(item)
                items[key] = saved_items[key] if is_edited else item
        added_since = saved_items.keys() - agreement.old_keys - new_items.keys()
        items |= {key: item for key, item in saved_items.items() if key in added_since}
        if items.keys() == new_items.keys() and all(items[key] is new_items[key] for key in items):
            return new
        result = _with_items(new, items)
        self._copies.append(result)
        return result


def _with_items(holder: Any, items: dict[Any, Any]) -> Any:
    if type(holder) is list:
        return list(items.values())
    result = copy.copy(holder)
    contents = result if isinstance(result, dict) else vars(result)
    contents.clear()
    contents.update(items)
    return result
