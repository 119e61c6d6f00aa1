"""The location of the cache folder, in which ddprepro keeps logs and torch environments."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    return Path(os.environ.get("DDPREPRO_CACHE_DIR") or user_cache_path("ddprepro")).absolute()
