"""A proxy on loopback that notes what it is asked for, and forwards nothing."""

import socketserver
import threading

VARIABLES = [
    spelling
    for name in ("http_proxy", "https_proxy", "grpc_proxy", "all_proxy")
    for spelling in (name, name.upper())
]
EXEMPTIONS = "no_proxy", "NO_PROXY", "no_grpc_proxy"


class _Refusal(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.requests.append(self.rfile.readline().decode(errors="replace").strip())
        while self.rfile.readline().strip():
            pass
        self.wfile.write(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n")


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Refusal)
        self.requests = []  # the first line of each
        url = f"http://127.0.0.1:{self.server_address[1]}"
        self.env = dict.fromkeys(VARIABLES, url) | dict.fromkeys(EXEMPTIONS, "")
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
