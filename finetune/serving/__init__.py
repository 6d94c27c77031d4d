"""`finetune serve`: a model behind HTTP. It imports torch only if the model does."""

import ipaddress
import os
import signal
import socket
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from finetune.errors import FinetuneError
from finetune.notices import logger
from finetune.prediction.loading import load
from finetune.settings.serving import KEY_VARIABLE, ServingSettings

_PACKAGES = {"fastapi": "fastapi", "uvicorn": '"uvicorn[standard]"', "prometheus_client": "prometheus-client"}


def serve(folder: str, settings: ServingSettings, **loading: Any) -> None:
    """Until a signal, after which what was accepted is still answered."""
    if missing := [package for module, package in _PACKAGES.items() if find_spec(module) is None]:
        raise FinetuneError(f'finetune serve needs more: pip install ".[serve]", or pip install {" ".join(missing)}')
    if (key := os.environ.get(KEY_VARIABLE)) is not None and not key.strip():
        raise FinetuneError(f"{KEY_VARIABLE} is set but empty. Give it a key, or unset it to serve without one.")
    from finetune.serving.app import make_app
    from finetune.serving.server import Server

    with _bound(settings.host, settings.port) as listener:
        app = make_app(load(folder, **loading), Path(folder).resolve().name, settings, key and key.strip())
        listener.listen(2048)
        host, port = listener.getsockname()[:2]
        if key is None and not ipaddress.ip_address(host).is_loopback:
            logger.warning("Whoever can reach this machine can use the model. %s sets a key.", KEY_VARIABLE)
        server = Server(app)
        for number in (signal.SIGINT, signal.SIGTERM):  # before it says that it serves
            signal.signal(number, server.handle_exit)
        logger.info(
            "Serving %s%s on http://%s:%d",
            folder,
            " with a key" * bool(key),
            f"[{host}]" if ":" in host else host,
            port,
        )
        server.run([listener])


def _bound(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a taken port shows at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name != "nt")
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise FinetuneError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Give another --port or --host."
        ) from None
    return listener
