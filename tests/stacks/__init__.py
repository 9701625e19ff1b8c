"""Real applications, servers and retrying clients around the proxy.

Each case runs three ways: with no proxy (the control), before a proxy that has only the defaults,
and before one that has the stack's recipe, as docs/recipes.md prints it.
"""
