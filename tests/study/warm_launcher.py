"""`tidegsa`, for a child of the tests' fork server. Its own server is a fork of it, and so imports nothing again."""

import multiprocessing
import os
import sys

from lit_tidegsa.study.launch import forkserver

ours, theirs = multiprocessing.Pipe()
if not (server := os.fork()):
    ours.close()
    os.setsid()
    forkserver.main(theirs)
    os._exit(0)
theirs.close()

from lit_tidegsa.cli import main  # noqa: E402
from lit_tidegsa.study.launch import children  # noqa: E402
from lit_tidegsa.study.report import publish  # noqa: E402

children.Children._start_server = lambda _: (ours, lambda: os.waitpid(server, 0))
publish.publish = lambda sizes: None
sys.exit(main())
