"""Telling a library's files from the user's, for the probe and the harness alike."""

import re

_IN_TORCH = (
    r"(_\w+|amp|ao|autograd|backends|cuda|distributed|distributions|export|fx|jit|multiprocessing|nn|onnx|optim|utils"
    r"|functional|hub|overrides|random|serialization|storage|tensor)"
)
_LIBRARY_FILE = re.compile(
    r"/(site|dist)-packages/"
    r"|/lib(64)?/python3[\d.]*t?/"
    r"|^<(frozen|string)"
    rf"|(^|/)torch/{_IN_TORCH}(/|\.py)"  # a source build, but not a folder of the user's that is called torch
    r"|/(bin|Scripts)/(torchrun|accelerate|deepspeed)"
    r"|/ddprepro[/_]probe/"
)


def is_library_file(path: str) -> bool:
    in_windows_standard_library = "\\lib\\" in path.lower()
    return in_windows_standard_library or bool(_LIBRARY_FILE.search(path.replace("\\", "/")))
