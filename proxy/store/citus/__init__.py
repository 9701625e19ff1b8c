"""The database as the rest of the store sees it: one server, or a Citus cluster.

Citus splits each table into shards by a hash of the record's id, and spreads the shards over its
worker nodes. A batch that went through the coordinator would be planned anew each time and commit
in two phases. So `Nodes` (nodes.py) sends each batch straight to the node that holds its records,
and shards.py rewrites the statement to use the shards' own tables there.

The proxy's map of the shards is only a hint. Every rewritten statement locks its shards against
moves, and fails with `Misplaced` unless they are on that node. The map is then read again.

On plain Postgres there is a single node, number 0, and nothing is rewritten.
"""

from proxy.store.citus.nodes import Nodes

__all__ = ["Nodes"]
