"""The other end of the output queues, written from the wire format alone. It runs as a process too.

python queues.py receive KEY COUNT     prints each message's type and words as JSON
python queues.py send KEY WORDS...     sends each JSON list of words
"""

import contextlib
import ctypes
import json
import os
import struct
import sys
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)
IPC_CREAT, IPC_EXCL, IPC_NOWAIT, IPC_RMID = 0o1000, 0o2000, 0o4000, 0
CLONE_NEWIPC = 0x08000000
LONGEST_MESSAGE = 1 << 20


def key_of(path, number, release="2.3"):
    if release < "2.5":
        return libc.ftok(path.encode(), number)
    status = os.stat(path)
    return ctypes.c_int(status.st_dev % 16 * 2**28 + status.st_ino % 256 * 2**20 + number % 2**20).value


def set_limits(**limits):
    """Call this only inside `private_queues`."""
    for name, value in limits.items():
        Path("/proc/sys/kernel", name).write_text(str(value))


@contextlib.contextmanager
def private_queues(**limits):
    """Gives this thread and its children an IPC namespace with these limits, or raises OSError."""
    with open("/proc/thread-self/ns/ipc") as shared:
        if libc.unshare(CLONE_NEWIPC):
            raise OSError(ctypes.get_errno(), "cannot make an IPC namespace")
        try:
            set_limits(**limits)
            yield
        finally:
            libc.setns(shared.fileno(), CLONE_NEWIPC)


class Queue:
    def __init__(self, key, flags=0):
        self.key, self.handle = key, libc.msgget(key, flags | 0o600)

    @classmethod
    def create_unused(cls, path, release="2.3", mode=0o600):
        """Return a new queue and its number. Queues that exist already belong to someone else."""
        for number in range(8255, 8000, -1):
            queue = cls(key_of(path, number, release), IPC_CREAT | IPC_EXCL | mode)
            if queue.handle >= 0:
                return queue, number
        raise OSError(ctypes.get_errno(), "no message queue could be created")

    def state(self, field):
        names, *rows = map(str.split, Path("/proc/sysvipc/msg").read_text().splitlines())
        return next(row[names.index(field)] for row in rows if row[1] == str(self.handle))

    def mode(self):
        return int(self.state("perms"), 8)

    def was_sent_to(self):
        return self.state("lspid") != "0"

    def remove(self):
        libc.msgctl(self.handle, IPC_RMID, None)

    def send(self, words, flags=0):
        return libc.msgsnd(self.handle, struct.pack(f"l{len(words)}i", 1, *words), 4 * len(words), flags) == 0

    def receive(self, flags=IPC_NOWAIT):
        buffer = ctypes.create_string_buffer(8 + LONGEST_MESSAGE)
        size = libc.msgrcv(self.handle, buffer, ctypes.c_size_t(LONGEST_MESSAGE), ctypes.c_long(0), flags)
        return list(struct.unpack_from(f"l{size // 4}i", buffer)) if size >= 0 else None


if __name__ == "__main__":
    peer = Queue(int(sys.argv[2]))
    if sys.argv[1] == "receive":
        print(json.dumps([peer.receive(flags=0) for _ in range(int(sys.argv[3]))]))
    else:
        sys.exit(not all(peer.send(json.loads(words)) for words in sys.argv[3:]))
