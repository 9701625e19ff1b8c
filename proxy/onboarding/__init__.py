"""The two commands that get a first configuration written and tested.

`init` writes a configuration, from an OpenAPI description if there is one. `openapi.py` parses the
file, `init_operations.py` finds each operation's key and credentials, and `init.py` turns those
into defaults and routes. A description seldom says everything, so whatever `init` had to guess
becomes a note, both on the terminal and at the top of the file.

`verify` sends one sample payment to a staging backend again and again, first directly and then
through the rules, and counts how often it was accepted. `verify.py` has the command and its cases,
`verify_proxy.py` the temporary proxy that they run against, and `verify_report.py` the results and
suggested fixes. `http_file.py` reads the sample, and `sandbox.py` runs a database for as long as
the command does. `demo` uses that too.

`files.py` has what both need to read a user's file and to write YAML. The running proxy uses
nothing in this package.
"""
