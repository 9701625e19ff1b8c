"""Everything that the proxy keeps in Postgres, which is the only source of truth.

Other packages use one `Store` (facade.py), which has a part for each job. A payment uses two of
them. `records` claims the key before the request is forwarded, or returns the record that already
holds it. `attempts` renews the claim's lease while the backend works, and then records the result.
`pause` and `history` keep both safe when the database comes back without its latest commits.
The other parts serve background work, operators and `doctor`.

A part keeps its SQL in sql/, and sql/schema.sql describes the tables. A statement passes through
these layers on its way to the server:

    batcher.py   gathers the requests that arrive together into one statement and one commit
    citus.py     picks the node that holds the records; plain Postgres has only one
    database.py  runs the statement with a time limit, and classifies its errors
    pool.py      lends a connection to whichever host takes writes

On the way, vault.py encrypts what is stored, and clock.py supplies the time.

A full queue raises `Overloaded`, and every other failure `Unavailable`. If its `maybe_committed` is
true, the statement may have taken effect, or may still do so. The proxy never forwards a request on
such a claim.
"""

from proxy.errors import Unavailable
from proxy.store.facade import Store

__all__ = ["Store", "Unavailable"]
