"""The promise itself, with no I/O and no clock: a key reaches the backend once.

A key has at most one record (records.py), whose id is a digest of the key and, unless the key is
unique anyway, of its caller (digests.py). transitions.py lists every way in which a record may
change, and says why each way back to a free key is safe. decision.py says what a request that meets
a record gets.

The store's SQL is tested against the transitions, and the model check explores them together with
the decision. So a change to the promise starts here.
"""
