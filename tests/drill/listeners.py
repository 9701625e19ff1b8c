"""The drill's servers take new connections in batches.

uvloop takes one in a turn of the loop. On a busy machine a request would then lie in the kernel's
queue for longer than `absent_after`, and the drill itself would break the promise's stated limit.
"""

import asyncio

from proxy.http.server import Acceptor
from tests import rig
from tests.rig import support


class Listener(support.Listener):
    async def start(self):
        await super().start()
        self._acceptor, self._opening = Acceptor(self._server.sockets[0].dup(), self._take), set()

    async def stop(self):
        self._acceptor.close()
        await super().stop()

    def _take(self, accepted):
        protocol = asyncio.StreamReaderProtocol(asyncio.StreamReader(), self._accept)
        opening = asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, accepted)
        self._opening.add(task := asyncio.create_task(opening))
        task.add_done_callback(self._opening.discard)
        return True


class Link(Listener, rig.Link):
    pass
