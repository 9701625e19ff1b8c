"""The running proxy: its processes and listeners, and how it starts, reloads and stops.

`service.serve` is the main process. It binds both ports, starts the embedded Postgres if no
database is named, and prepares the database. It then runs `admin_listener` and the `Reloader`.

Callers are served by a `Worker`, which puts the HTTP server, the gateway and the engine on one
event loop. With `workers: 1` it runs in the main process. With more, a `WorkerPool` runs each in a
process of its own. Both have the same methods (`run`, `open`, `apply`, `stop` and `is_alive`), so
the main process treats them alike.
"""
