"""stalling_fs.py FOLDER PROGRAM UID: a FUSE file system that stalls. Run it in a mount namespace of its own.

`names` is all x, and each read of it is slow. `getattr`, `open`, `read` and `flush` are copies of PROGRAM.
Each never answers the request that it is named for, unless UID asks. It prints a file's name when it first
stalls. The kernel aborts every request when this exits, which it does at the end of its input at the latest.
"""

import ctypes
import errno
import os
import signal
import struct
import sys
import threading

LOOKUP, FORGET, GETATTR, OPEN, READ, RELEASE, FLUSH, INIT = 1, 2, 3, 14, 15, 18, 25, 26
UNANSWERED = {FORGET, 36, 42}  # With INTERRUPT and BATCH_FORGET.
ASYNC_READ, KEEP_CACHE = 1, 2
ROOT, FIRST_FILE, PAGE = 1, 2, 4096
HEADER = struct.Struct("<IIQQIIII")
# A reader that gives up after a second would not notice.
SLOW_SECONDS = 0.9
HANGS = {"getattr": GETATTR, "open": OPEN, "read": READ, "flush": FLUSH}

folder, program, served_uid = sys.argv[1], sys.argv[2], int(sys.argv[3])
with open(program, "rb") as image:
    contents = {**dict.fromkeys(HANGS, image.read()), "names": b"x" * 200 * PAGE}
files = dict(enumerate(contents, FIRST_FILE))
stalled = set()


def attributes(node):
    size, mode = (0, 0o40755) if node == ROOT else (len(contents[files[node]]), 0o100755)
    return struct.pack("<6Q10I", node, size, 0, 0, 0, 0, 0, 0, 0, mode, 1, 0, 0, 0, PAGE, 0)


def extent(body):
    offset, size = struct.unpack_from("<8xQI", body)
    return slice(offset, offset + size)


def answer(opcode, node, body):
    """The bytes, or the number of an error. Nothing but pages may be cached, and none is read ahead."""
    if opcode == INIT:
        return struct.pack("<4I2HI40x", 7, 31, 0, ASYNC_READ, 1000, 1000, PAGE)
    if opcode == LOOKUP:
        for child, name in files.items():
            if body == name.encode() + b"\0":
                return struct.pack("<Q32x", child) + attributes(child)
        return errno.ENOENT
    if opcode == GETATTR:
        return bytes(16) + attributes(node)
    if opcode == OPEN:
        return struct.pack("<8xI4x", KEEP_CACHE)
    if opcode == READ:
        return contents[files[node]][extent(body)]
    return b"" if opcode in (FLUSH, RELEASE) else errno.ENOSYS


def reply(unique, result):
    error, body = (-result, b"") if isinstance(result, int) else (0, result)
    os.write(device, struct.pack("<IiQ", 16 + len(body), error, unique) + body)


def hangs(name, opcode, uid, body):
    if HANGS.get(name) != opcode or uid == served_uid:
        return False
    # Only the section headers, since the program itself would wait for a page that another is reading.
    return opcode != READ or extent(body).stop >= len(contents[name])


def note(name):
    if name not in stalled:
        stalled.add(name)
        print(name, flush=True)


def serve():
    while True:
        request = os.read(device, 1 << 17)
        _, opcode, unique, node, uid, *_ = HEADER.unpack_from(request)
        name, body = files.get(node), request[HEADER.size :]
        if hangs(name, opcode, uid, body):
            note(name)
        elif (name, opcode) == ("names", READ):
            note(name)
            threading.Timer(SLOW_SECONDS, reply, [unique, answer(opcode, node, body)]).start()
        elif opcode not in UNANSWERED:
            reply(unique, answer(opcode, node, body))


# In case the test itself is stuck.
signal.alarm(300)
device = os.open("/dev/fuse", os.O_RDWR)
options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other"
if ctypes.CDLL(None, use_errno=True).mount(b"stalling", folder.encode(), b"fuse", 0, options.encode()):
    sys.exit(f"cannot mount FUSE: {os.strerror(ctypes.get_errno())}")
print("mounted", flush=True)
threading.Thread(target=serve).start()
sys.stdin.read()
os._exit(0)
