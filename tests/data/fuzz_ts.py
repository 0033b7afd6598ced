"""Damage .ts files at random; `read` may succeed or raise `InputError`, and nothing else.

Run as `python -m tests.data.fuzz_ts [SECONDS] [SEED]`. The test suite runs a few hundred rounds.
"""

import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

from klink_fast.data import read
from klink_fast.errors import InputError

SEEDS = [
    b"# caf\xe9\n@problemName A\n@dimensions 2\n@classLabel true a b\n@data\n"
    b"1,2.5,-3e2:4,?,6:a\n7,8,9:1,2,NaN:b\n",
    b"@equalLength false\r\n@targetLabel true\r\n@data\r\n1,2:3:0.5\r\n1,2,3:4,5,6:-1\r\n",
    b"@classLabel false\n@data\n1,2,3\n4,5\n",
    b"@timeStamps true\n@classLabel true 1\n@data\n(0,1.5),(2,3):(1,4):1\n(5,1):(5,?):1\n",
    b"@timeStamps true\n@classLabel true 1\n@data\n"
    b"(2021-03-04 05:06:07,-1.5),(2021-03-04 05:06:08,2.5e-3):(2021-03-04T05:06:09Z,1):1\n",
    b"@timeStamps true\n@data\n(13/03/2021 05:06,1),(01/04/2021 05:06,2)\n",
]
PIECES = [
    *(bytes([byte]) for byte in b",:()?@#%\n\r\t .-+e09/\"'\0\xff"),
    *(b"@data", b"@dimensions ", b"@classLabel true", b"@targetLabel true", b"false", b"()"),
    *(b"inf", b"nan", b"1e99", b"9" * 30, b"0x1F", b"1_0", "\ufeff".encode(), "٣²−\u2028".encode()),
]


def damage(text: bytes, rng: random.Random) -> bytes:
    for _ in range(rng.randint(1, 4)):
        start = rng.randint(0, len(text))
        end = start + rng.choice([0, 0, 1, 1, 5, 30, len(text)])
        other = rng.choice(SEEDS)
        spliced = other[(at := rng.randrange(len(other))) : at + 20]
        piece = rng.choice([b"", rng.choice(PIECES), rng.choice(PIECES), spliced, rng.randbytes(1)])
        text = text[:start] + piece + text[end:]
    return text


def attempt(path: Path, rng: random.Random) -> str:
    path.write_bytes(text := damage(rng.choice(SEEDS), rng))
    try:
        with warnings.catch_warnings(action="error"):
            data = read(path)
        assert data.y is None or len(data.y) == len(data)
        for case in data.X:
            assert case.dtype == np.float32
            assert case.size > 0
            assert len(case) == data.num_sensors
            assert not np.isinf(case).any()
    except InputError:
        return "refused"
    except Exception as error:
        error.add_note(f"The file was {text!r}")
        raise
    return "read"


def main(seconds: float = 600, seed: float = 0) -> None:
    rng, outcomes, end = random.Random(seed), Counter(), time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < end:
            outcomes[attempt(Path(folder, "fuzz.ts"), rng)] += 1
    print(dict(outcomes))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
