"""Apart from `common`, so that catching it needs no Triton."""

from klink_fast.errors import UnavailableError


class KernelError(UnavailableError):
    """Triton could not compile or launch a kernel for these shapes on this card."""


def summary(error: BaseException) -> str:
    """The innermost cause in a line; the compiler's own message is mostly the kernel's source."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1].strip().rstrip('.')}"
