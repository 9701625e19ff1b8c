"""The ways in which a database operation fails, and how to explain a driver's error to a person."""

import re
import ssl

import asyncpg

from proxy.errors import Unavailable

_RDS_REFUSAL = re.compile(r"RDS Proxy.* support.* option", re.IGNORECASE)


class Overdue(Unavailable):
    """A statement with a large response timed out. The network may be slow and the server fine."""


class Rejected(Unavailable):
    """The server rolled the statement back because of some of its rows."""


class Contended(Rejected):
    """Someone else holds one of the rows, so the same statement may succeed later."""


class Misplaced(Contended):
    """The statement went to a node that does not hold all of its rows, and had no effect."""


class Refused(Exception):
    """A failure that the driver does not report as one, such as a server that is read-only."""

    def __init__(self, why: str, fix: str | None = None) -> None:
        super().__init__(why)
        self.fix = fix


# Every exception that means that the database, or the way to it, has failed.
DATABASE_ERRORS = (
    OSError,
    Refused,
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)


def cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    # Only the first line is safe to log, since a DETAIL line may quote a row.
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


def suggested_fix(error: Exception) -> str | None:
    """Returns what the operator should change, or None if the error may pass by itself."""
    if isinstance(error, Refused):
        return error.fix
    text = str(error)  # PgBouncer gives all its errors the same code, so only the text helps.
    if "pg_hba.conf" in text:
        return "Allow this client in pg_hba.conf, or correct the user or sslmode in database.url."
    if isinstance(error, asyncpg.InvalidAuthorizationSpecificationError) or (
        "authentication failed" in text or "no such user" in text
    ):
        return "Check the user and password in database.url."
    if isinstance(error, asyncpg.InvalidCatalogNameError) or "no such database" in text:
        return "Create that database, or correct its name in database.url."
    if isinstance(error, asyncpg.InsufficientPrivilegeError | asyncpg.InvalidSchemaNameError):
        return "Grant the role what it lacks, or run `idempotency-proxy migrate` as the owner."
    if "unsupported startup parameter" in text or _RDS_REFUSAL.search(text):
        return "Behind a pooler, set database.pooler: true, and put no settings in database.url."
    if isinstance(error, ssl.SSLCertVerificationError) or "rejected SSL upgrade" in text:
        return "Check the host name, sslmode and sslrootcert in database.url."
    if isinstance(error, asyncpg.ClientConfigurationError) or "unrecognized config" in text:
        return "Correct the options in database.url."
    if isinstance(error, asyncpg.SyntaxOrAccessError):
        return (
            "Its tables are not what idempotency_migrations says. Check the database's name and "
            "search_path, and restore whatever was dropped or changed."
        )
    return None
