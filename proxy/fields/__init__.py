"""The kinds of value that the configuration's models are built from.

Each is a type annotation that carries its own parser, error message and JSON Schema, so a model
only has to say `timeout: Period`. `scalars` has the general kinds, such as durations and sizes, and
`Section`, the base of every model. `network` has addresses, URLs and headers.

They are a package of their own because both proxy/rules and proxy/config declare models.
"""
