"""Serving MLflow's web interface on the working folder's runs."""

import socket

from lit_tidegsa.tracking.store import Store, runs_folder, store_exists
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import UserError


def serve_ui(port: int) -> int:
    """Print the page's address and serve it on 127.0.0.1 until interrupted. The server replaces this process."""
    if not store_exists():
        log.warning(f"there are no runs in {runs_folder()} yet; the UI shows those of the folder it is started in")
    store = Store()
    if store.is_server:
        print(f"MLFLOW_TRACKING_URI names a server, which has its own UI: {store.address}")
        return 0
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on port {port} ({error}); choose another with --port") from None
    page = f"http://127.0.0.1:{port}/#/experiments?workflowType=machine_learning"
    print(f"MLflow UI: {page}  (Ctrl-C stops it)", flush=True)
    return store.serve(port)
