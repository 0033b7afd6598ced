import re

from tests.support import Oracle


def renamed_oracle(name, keys):
    """The oracle with its keys rewritten by each pattern of `keys` in turn."""
    oracle = Oracle(name)
    for pattern, new in keys.items():
        oracle.arrays = {re.sub(pattern, new, key): x for key, x in oracle.arrays.items()}
    return oracle
