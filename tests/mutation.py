"""Seeded random slips in a document."""

import copy

VALUES = [
    None, True, False, 0, 1, 2, 3, 7, -1, 64, 2**31, 2**62, 2**63, -(2**63), 10**30, 0.5, "", "x", "3F800000",
    "FLOAT", "INT32", "INT64", "BOOLEAN", "FP8_E4M3", "F8_128x4", "BOTTOM_RIGHT", "SDPA", "MATMUL", "ADD",
    [], [1], [0, 0], [1, 1, 1, 1], [2] * 9, [[0, 1]], {}, {"index": 1, "value": 3}, {"index": 4, "value": None},
]  # fmt: skip
KEYS = [
    "ragged_offset_uid", "ragged_offset_multiplier", "alignment", "has_compile_time_constant", "name", "novel",
    "Bias", "IN_1", "IN_2", "SEQ_LEN_Q", "Page_table_K", "Page_table_V", "Stats", "Group_offset", "BIAS", "0", "7",
]  # fmt: skip


def _slots(value):
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(member, dict | list):
            yield from _slots(member)


def mutate(doc, random):
    """Change the document in place, once."""
    slots = list(_slots(doc))
    container, key = random.choice(slots)
    action = random.randrange(6)
    if action == 0:
        del container[key]
    elif action == 1 and isinstance(container, dict):
        container[random.choice(KEYS)] = random.choice([1, 2, 3, 4, copy.deepcopy(random.choice(VALUES))])
    elif action == 1:
        container.insert(key, copy.deepcopy(container[key]))
    elif action == 2:
        container[key] = copy.deepcopy(random.choice(VALUES))
    else:  # a value of the same type gets past the models, to the checks behind them
        alike = [other[at] for other, at in slots if type(other[at]) is type(container[key])]
        alike += [value for value in VALUES if type(value) is type(container[key])] * 3
        container[key] = copy.deepcopy(random.choice(alike))
