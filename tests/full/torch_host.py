"""Starts the probe's worker for each connection to a socket, from a process that has made its
imports. Those take longer than all the runs of a tiny model, and a scenario would pay twice."""

import os
import signal
import socket
import sys

from detcheck.probe import loading, worker

loading.import_ahead({})
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
with socket.socket(fileno=int(sys.argv[1])) as listener:
    while True:
        with listener.accept()[0] as connection:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                listener.close()
                os.dup2(connection.fileno(), 0)
                os.dup2(connection.fileno(), 1)
                worker.main()
                os._exit(0)
