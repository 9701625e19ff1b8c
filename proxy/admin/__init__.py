"""What operators use: health checks, metrics, the records API and the console.

All of it is served on the admin listener, a second port that callers never reach. application.py
puts the routes together. Health checks, metrics and the console's static files need no token.
Every request under /api passes the middleware in access.py, which finds out who the operator is and
turns errors into responses.

api.py only translates HTTP. It parses a request into a model from inputs.py, calls an `Operator`
(operators.py), and returns a model from views.py. It builds the OpenAPI document from the same
models. The `records` command calls the same `Operator` straight on the database, so the two cannot
disagree. That command must start quickly, so those three modules, and this one, import nothing from
aiohttp. To add an endpoint, write a method of `Operator` and a row of the table in api.py.

The logic of manual decisions is in proxy/doubts/decisions.py, and that of providers' reports in
proxy/doubts/reports. The console (static/) is plain JavaScript that calls the API.
"""
