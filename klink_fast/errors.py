"""Errors whose message is meant for the user; the command line prints them with no traceback."""


class KLinkError(Exception):
    """Base of every error that names a cause the user can mend."""


class InputError(KLinkError, ValueError):
    """An argument, an array or a file is not what the call needs."""


class UnavailableError(KLinkError, RuntimeError):
    """A backend, a device, a download or a language model cannot be had here."""
