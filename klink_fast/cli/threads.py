"""How PyTorch's threads wait, which a command may set since the process is its own."""

import os
import sys

_BUSY_LOAD = 0.5


def yield_when_busy() -> None:
    """On a loaded machine, have OpenMP's idle threads sleep soon. Call it before importing torch.

    They would spin for milliseconds after each operator, on the core that a sibling is waiting for,
    and a small fit then takes over ten times as long. On an idle machine, sleeping sooner costs
    about a sixth of the time, so nothing changes there. The user's own settings stand.
    """
    chosen = os.environ.keys() & {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"}
    if sys.platform == "linux" and not chosen and os.getloadavg()[0] >= _BUSY_LOAD:
        os.environ["GOMP_SPINCOUNT"] = "3000"
