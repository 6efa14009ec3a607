"""Runs a command, and kills its process group once standard input closes, as it does when the parent dies."""

import os
import signal
import sys

if __name__ == "__main__":
    if os.fork() == 0:
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.execv(sys.argv[1], sys.argv[1:])
