"""engine.py PORT TLS_PORT FOLDER SETUP CA CERT KEY: today's ClickHouse engine, from chdb, behind as much
of HTTP as we use.

SETUP is SQL that makes the users. A user whose name ends in `_by_certificate` logs in by a certificate
for that name, and the others have no password. No partition may be dropped without lifting the guard.
"""

import re
import ssl
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from chdb.session import Session

port, tls_port, folder, setup, authority, certificate, key = sys.argv[1:]
config, users, rows = (Path(folder) / name for name in ["config.xml", "users.xml", "rows"])
users.write_text(
    "<clickhouse><profiles><default/></profiles><users><default><password/><profile>default</profile>"
    "<access_management>1</access_management></default></users></clickhouse>"
)
# The cluster's one shard is the engine itself, which it reads without a connection.
config.write_text(
    f"<clickhouse><tcp_port>{port}</tcp_port><remote_servers><fleet><shard><replica><host>127.0.0.1</host>"
    f"<port>{port}</port></replica></shard></fleet></remote_servers><users_config>{users}</users_config>"
    "<max_partition_size_to_drop>1</max_partition_size_to_drop><access_control_improvements>"
    "<allow_impersonate_user>1</allow_impersonate_user></access_control_improvements></clickhouse>"
)
location = f"{folder}/data?config-file={config}"
# The engine lives while one session does.
administrator, one_at_a_time = Session(location), threading.Lock()
for statement in filter(str.strip, setup.split(";")):
    administrator.query(statement)


def run(user, settings, body):
    if insert := re.match(rb"(INSERT INTO \S+) FORMAT RowBinary\n", body):
        rows.write_bytes(body[insert.end() :])
        body = insert[1] + f" FROM INFILE '{rows}' FORMAT RowBinary".encode()
    statement, is_binary = re.subn(r"^(SELECT .*) FORMAT RowBinary$", r"\1", body.decode())
    with Session(location) as session:
        session.query(f"EXECUTE AS {user}")
        if settings:
            session.query("SET " + ", ".join(f"{name} = '{value}'" for name, value in settings))
        # One shard cannot show it, but with this setting the others' subqueries would read this one's tables.
        is_global = (
            "SELECT throwIf(getSetting('prefer_global_in_and_join'), 'it would hide the other shards')"
        )
        if "cluster(" in statement:
            session.query(is_global)
        result = session.query(statement, "RowBinary" if is_binary else "TabSeparated")
        return result.bytes() if result else b""


class Handler(BaseHTTPRequestHandler):
    def may_log_in(self, user):
        if self.headers["X-ClickHouse-SSL-Certificate-Auth"] != "on":
            return not user.endswith("_by_certificate")
        names = self.connection.getpeercert()["subjectAltName"]
        return (
            user.endswith("_by_certificate")
            and ("DNS", user) in names
            and not self.headers["X-ClickHouse-Key"]
        )

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        user = self.headers.get("X-ClickHouse-User", "default")
        settings = [pair for pair in parse_qsl(urlsplit(self.path).query) if pair[0] != "wait_end_of_query"]
        try:
            with one_at_a_time:
                status, answer = (
                    (200, run(user, settings, body)) if self.may_log_in(user) else (403, b"Code: 516")
                )
        except RuntimeError as error:
            status, answer = 500, str(error).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass


tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority)
tls.load_cert_chain(certificate, key)
tls.verify_mode = ssl.CERT_REQUIRED
secure = HTTPServer(("127.0.0.1", int(tls_port)), Handler)
secure.socket = tls.wrap_socket(secure.socket, server_side=True)
threading.Thread(target=secure.serve_forever).start()
HTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
