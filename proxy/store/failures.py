"""The ways in which a step of the store fails."""

from proxy.errors import Unavailable


class Overdue(Unavailable):
    """A bulky statement ran out of time, which may be the link's fault alone."""


class Rejected(Unavailable):
    """The server rolled the statement back because of some of its rows."""


class Contended(Rejected):
    """Someone else holds one of the rows, so the same statement may succeed later."""


class Misplaced(Contended):
    """The statement went to a node that does not hold all of its rows, and had no effect."""
