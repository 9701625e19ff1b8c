"""A sample payments backend, and a tour of the proxy in front of it.

`backend.py` charges for every request that reaches it, and can be told to fail. `tour.py` sends it
payments, with and without the proxy, and compares the responses with its ledger. The `demo`
command, in `proxy/cli/demo.py`, starts both and a real proxy with the rules in `proxy.yaml`.
`python -m proxy.demo` runs the backend alone, for the tutorial and the deployment examples.

This package imports nothing from the rest of the proxy, and meets it only over HTTP.
"""
