"""Builds a local package index of tiny wheels, whose fake torch has little more than a version number."""

import contextlib
import functools
import os
import ssl
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import trustme

FAKE_TORCH = """
import os, sys, time, types
__version__ = "{version}"
version = types.SimpleNamespace(cuda=None)
distributed = sys.modules["torch.distributed"] = types.ModuleType("torch.distributed")
for name in ("", "gloo_", "nccl_", "mpi_"):
    setattr(distributed, f"is_{{name}}available", lambda: True)
while os.path.exists(os.environ.get("HOLD", "")):
    time.sleep(0.05)
"""


def write_wheel(index, name, version, source="", tag="py3-none-any"):
    (index / name).mkdir(exist_ok=True)
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(index / name / f"{name}-{version}-{tag}.whl", "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", source)
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        wheel.writestr(f"{info}/RECORD", "")
    links = "".join(f'<a href="{path.name}">{path.name}</a>' for path in (index / name).glob("*.whl"))
    (index / name / "index.html").write_text(links)


def make_index(tmp_path, monkeypatch):
    """Create the index, and set the environment variables that make uv use only it and a temporary cache."""
    index = tmp_path / "index"
    index.mkdir()
    for version in ("2.4.0", "2.4.1", "2.5.0"):
        write_wheel(index, "torch", version, FAKE_TORCH.format(version=version))
    for name in ("torchvision", "tensorboard", "ipykernel", "easydict", "attrdict", "numpy"):
        write_wheel(index, name, "1.0")
    for name in [name for name in os.environ if name.startswith("UV_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.as_uri())
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("DDPREPRO_CACHE_DIR", str(tmp_path / "my cache"))
    return index


@contextlib.contextmanager
def imitated_indexes(folder):
    """Yield the variables of an HTTPS proxy that answers every request from a folder, and forwards none."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "authority.pem")

    class Handler(SimpleHTTPRequestHandler):
        def do_CONNECT(self):
            self.send_response(200)
            self.end_headers()
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert(self.path.rpartition(":")[0]).configure_cert(context)
            with context.wrap_socket(self.connection, server_side=True) as connection:
                SimpleHTTPRequestHandler(connection, self.client_address, self.server, directory=folder)

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield {
                "HTTPS_PROXY": f"http://127.0.0.1:{server.server_port}",
                "SSL_CERT_FILE": str(folder / "authority.pem"),
            }
        finally:
            server.shutdown()
