"""Logs, metrics and traces. None of them ever holds a credential, a body or a query.

Code anywhere may call `logs.log` or change a metric in `metrics`. Neither blocks or raises. With
several workers, each process keeps its metrics in files, and the main process adds them up when
it is scraped.

Tracing is optional. `traces.py` has the interface, whose base classes do nothing, and `otel.py`
implements it. OpenTelemetry is imported only if the environment asks for traces.
"""

import os

WORKERS_FOLDER_VARIABLE = "IDEMPOTENCY_PROXY_WORKERS_FOLDER"

# prometheus_client keeps metrics in files if its variable names a folder when it is imported. An
# inherited value belongs to some other program, so it is removed. Only our own main process may
# name a folder for its workers, and it uses a variable of ours to do so.
for _name in ("PROMETHEUS_MULTIPROC_DIR", "prometheus_multiproc_dir"):
    os.environ.pop(_name, None)
if _folder := os.environ.pop(WORKERS_FOLDER_VARIABLE, None):
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = _folder
