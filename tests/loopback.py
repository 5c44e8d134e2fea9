"""Keeps the processes of a distributed test on this machine's loopback interface."""

import os

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo", "OMP_NUM_THREADS": "1"}
