"""A server's life: take the port, load the model, and answer until a signal comes."""

import errno
import ipaddress
import signal
import socket
from pathlib import Path
from typing import Any

import uvicorn

from modelyard import api
from modelyard.console import log
from modelyard.errors import InputError
from modelyard.serve.limits import Limits

# By task, or by a vlm's stage.
_NOT_SERVED = {
    "anonymize": "its generator repaints crops that come with masks. Use modelyard anonymize.",
    "operator": "an operator combines several inputs, and renders into files. Use predict.",
    "rm": "a reward model scores whole conversations, and answers no question. Use predict.",
    "pretrain": "the stage pretrain continues text, and knows no images or chats. Use predict.",
}


def serve(
    path: Path, host: str, port: int, key: str | None, limits: Limits, **options: Any
) -> None:
    """`options` are those of `api.load`."""
    with listen(host, port) as listener:
        if key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            log.warning(
                f"anyone who can reach {host} can use this model. "
                "To require a key, set MODELYARD_API_KEY."
            )
        Server(path, key, limits, **options).answer(listener)


def listen(host: str, port: int) -> socket.socket:
    """Clients that connect wait until the server answers."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"port {port} is in use on {host}. Choose another with --port."
        else:
            reason = str(error.strerror).partition(" (while")[0]
            message = f"cannot listen on {host}, port {port}: {reason}. Check --host and --port."
        raise InputError(message) from error
    # Connections inherit it. Without it, each response's body would wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server(uvicorn.Server):
    """uvicorn with a loaded model."""

    def __init__(self, path: Path, key: str | None, limits: Limits, **options: Any) -> None:
        # These import torch, for which an error about the port should not wait.
        from modelyard.runs.weights import read_card
        from modelyard.serve.app import make_app
        from modelyard.serve.service import Service

        card, name = read_card(path), path.resolve().name
        is_vlm = card.get("task") == "vlm"
        if reason := _NOT_SERVED.get(card["settings"]["stage"] if is_vlm else card.get("task", "")):
            raise InputError(f"{path} cannot be served: {reason}")
        predictor: Any = api.load(path, **options)
        if is_vlm:
            from modelyard.serve import chat, vlm

            self.service: Service = (service := vlm.VlmService(predictor, name, limits))
            chat.add_routes(app := make_app(service, key), service)
        else:
            self.service = Service(predictor, name, limits)
            app = make_app(self.service, key)
        self.service.check()
        quiet: dict[str, Any] = {"log_config": None, "access_log": False}
        super().__init__(uvicorn.Config(app, lifespan="off", ws="none", **quiet))

    def answer(self, listener: socket.socket) -> None:
        """Returns once it is told to stop, and the requests in flight have their answers."""
        with self.service.running():
            self.run([listener])

    async def startup(self, sockets: Any = None) -> None:
        await super().startup(sockets)
        host, port = sockets[0].getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        routes = ", ".join(route.path for route in self.config.app.routes if "{" not in route.path)  # type: ignore[union-attr]
        log.info(f"Serving {self.service.name} at {url} ({routes}). Press Ctrl-C to stop.")

    def handle_exit(self, sig: int, frame: object) -> None:
        """A signal is a server's usual end, so it is not raised again as uvicorn would."""
        self.should_exit = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    async def shutdown(self, sockets: Any = None) -> None:
        log.info("Stopping after the requests in flight. Press Ctrl-C to stop at once.")
        await super().shutdown(sockets)
