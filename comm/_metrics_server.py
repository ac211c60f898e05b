"""Serves a WSGI application in the background, without a word on the job's standard error."""

import socket
import threading
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer


class _Handler(WSGIRequestHandler):
    timeout = 30  # A caller that says nothing must not keep a thread and a descriptor for ever.

    def log_message(self, format: str, *args: Any) -> None:
        pass


class Server(ThreadingMixIn, WSGIServer):
    """prometheus-client has one too, which prints a traceback for each caller that hangs up."""

    daemon_threads = True

    def __init__(self, host: str, port: int, application: Any) -> None:
        self.address_family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        super().__init__((host, port), _Handler)
        self.set_app(application)
        threading.Thread(target=self.serve_forever, name="accl-metrics", daemon=True).start()

    def server_bind(self) -> None:
        """The base class also looks up the address's name, which blocks where DNS is down."""
        TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Only a connection's errors come here. The handler prints the application's."""
