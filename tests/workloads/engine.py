"""engine.py PORT FOLDER: today's ClickHouse engine, from chdb, behind as much of HTTP as we use."""

import re
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from chdb.session import Session

port, folder = int(sys.argv[1]), Path(sys.argv[2])
config = folder / "config.xml"
# The cluster's one shard is the engine itself, which it reads without a connection.
config.write_text(
    f"<clickhouse><tcp_port>{port}</tcp_port><remote_servers><fleet><shard><replica><host>127.0.0.1</host>"
    f"<port>{port}</port></replica></shard></fleet></remote_servers></clickhouse>"
)
session = Session(f"{folder}/data?config-file={config}")


def run(body):
    if insert := re.match(rb"(INSERT INTO \S+) FORMAT RowBinary\n", body):
        (folder / "rows").write_bytes(body[insert.end() :])
        body = insert[1] + f" FROM INFILE '{folder}/rows' FORMAT RowBinary".encode()
    statement, is_binary = re.subn(r"^(SELECT .*) FORMAT RowBinary$", r"\1", body.decode())
    result = session.query(statement, "RowBinary" if is_binary else "TabSeparated")
    return result.bytes() if result else b""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            status, answer = 200, run(self.rfile.read(int(self.headers["Content-Length"])))
        except RuntimeError as error:
            status, answer = 500, str(error).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass


HTTPServer(("127.0.0.1", port), Handler).serve_forever()
