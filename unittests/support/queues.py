"""The other end of the output channel, written from the wire format alone. It runs as a process too.

python queues.py receive KEY COUNT     prints each message's type and words as JSON
python queues.py send KEY WORDS...     sends each JSON list of words
"""

import ctypes
import json
import os
import struct
import sys

libc = ctypes.CDLL(None, use_errno=True)
IPC_CREAT, IPC_EXCL, IPC_NOWAIT, IPC_RMID = 0o1000, 0o2000, 0o4000, 0


def key_of(path, number):
    status = os.stat(path)
    return ctypes.c_int(number % 256 << 24 | status.st_dev % 256 << 16 | status.st_ino % 65536).value


class Queue:
    def __init__(self, key, flags=0):
        self.key, self.handle = key, libc.msgget(key, flags | 0o666)

    @classmethod
    def create_unused(cls, path):
        """Return a new queue and its number. Queues that exist already belong to someone else."""
        for number in range(255, 1, -1):
            queue = cls(key_of(path, number), IPC_CREAT | IPC_EXCL)
            if queue.handle >= 0:
                return queue, number
        raise OSError(ctypes.get_errno(), "no message queue could be created")

    def remove(self):
        libc.msgctl(self.handle, IPC_RMID, None)

    def send(self, words, flags=0):
        return libc.msgsnd(self.handle, struct.pack(f"l{len(words)}i", 1, *words), 4 * len(words), flags) == 0

    def receive(self, flags=IPC_NOWAIT):
        buffer = ctypes.create_string_buffer(16384)
        size = libc.msgrcv(self.handle, buffer, ctypes.c_size_t(16000), ctypes.c_long(0), flags)
        return list(struct.unpack_from(f"l{size // 4}i", buffer)) if size >= 0 else None


if __name__ == "__main__":
    peer = Queue(int(sys.argv[2]))
    if sys.argv[1] == "receive":
        print(json.dumps([peer.receive(flags=0) for _ in range(int(sys.argv[3]))]))
    else:
        sys.exit(not all(peer.send(json.loads(words)) for words in sys.argv[3:]))
