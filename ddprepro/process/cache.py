"""Where ddprepro keeps logs and environments."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    return Path(os.environ.get("DDPREPRO_CACHE_DIR") or user_cache_path("ddprepro")).absolute()
