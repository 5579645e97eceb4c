"""Which cases of a shared test the emulated sweep keeps.

Nearly every new combination of parameters costs seconds of compiling. So a test keeps two cases
that differ as much as they can, each on one card, and the next test starts from other values.
"""

import itertools
import zlib
from collections import Counter, defaultdict

from support import Backend

_CASES_A_TEST = 2


def _values(item, with_card=True):
    parameters = item.callspec.params.items()
    return tuple((k, repr(v)) for k, v in parameters if with_card or not isinstance(v, Backend))


def _pairs(item):
    return list(itertools.combinations_with_replacement(_values(item), 2))


def _of_one_test(items, is_chosen):
    mark = items[0].get_closest_marker("sweep")
    names, groups, seen = mark.args if mark else (), defaultdict(list), Counter()
    for item in sorted(items, key=lambda item: zlib.crc32(item.name.encode())):
        groups[tuple(repr(item.callspec.params[name]) for name in names)].append(item)
    for _, rest in sorted(groups.items()):
        kept = list(filter(is_chosen, rest))
        seen.update(pair for item in kept for pair in _pairs(item))
        while len(kept) < (1 if mark else _CASES_A_TEST):
            taken = {_values(item, with_card=False) for item in kept}
            if not (rest := [i for i in rest if _values(i, with_card=False) not in taken]):
                break
            kept.append(min(rest, key=lambda item: sum(seen[pair] for pair in _pairs(item))))
            seen.update(_pairs(kept[-1]))
        yield from kept


def kept(items, is_chosen):
    """The chosen cases, and a few more; or under a `sweep` mark, one for each of its products."""
    tests = defaultdict(list)
    for item in items:
        tests[item.parent, item.originalname].append(item)
    return {item for cases in tests.values() for item in _of_one_test(cases, is_chosen)}
