"""Where the library keeps what it can make again."""

import os
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    """The cache's subfolder `name`, under `$KLINK_FAST_CACHE` if set. It may not exist yet."""
    root = os.environ.get("KLINK_FAST_CACHE") or platformdirs.user_cache_dir("klink_fast")
    return Path(root).expanduser() / name
