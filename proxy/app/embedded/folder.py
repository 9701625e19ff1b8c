"""The data folder, and the account that Postgres runs as: whoever owns that folder."""

import os
import pwd
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import platformdirs

from proxy.app.embedded.keeper import USERS_LOCK
from proxy.errors import SetupError

_NAME = "idempotency-proxy"
_IGNORED_FILES = {"lost+found", ".DS_Store"}


def default_data_dir() -> Path:
    if os.geteuid() != 0:
        return platformdirs.user_data_path(_NAME)
    # Postgres will not run as root, and no other account can enter root's home.
    return (
        platformdirs.site_data_path(_NAME) if sys.platform == "darwin" else Path("/var/lib", _NAME)
    )


def unprivileged_account() -> pwd.struct_passwd:
    """The account that runs Postgres when the proxy runs as root."""
    for name in ("postgres", "nobody"):
        with suppress(KeyError):
            return pwd.getpwnam(name)
    raise SetupError("Postgres will not run as root. Add an account named postgres for it.")


@dataclass(frozen=True)
class Folder:
    path: Path

    @classmethod
    def prepare(cls, data_dir: Path | None) -> Self:
        folder = cls((data_dir or default_data_dir()).expanduser().resolve())
        try:
            folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder._refuse_if_foreign()
            if os.geteuid() == 0:
                folder._hand_to_unprivileged_account()
            with folder.open(USERS_LOCK):  # the first file, which marks the folder as ours
                return folder
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise SetupError(
                f"The data folder {folder.path} cannot be used ({cause}). "
                "Choose another with --data-dir."
            ) from None

    @contextmanager
    def open(self, name: str, flags: int = os.O_RDONLY) -> Iterator[int]:
        # Root writes here too, so it must not follow a link that the folder's owner made.
        descriptor = os.open(self.path / name, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            if os.geteuid() == 0:
                os.fchown(descriptor, self.path.stat().st_uid, -1)
            yield descriptor
        finally:
            os.close(descriptor)

    def _refuse_if_foreign(self) -> None:
        names = {entry.name for entry in self.path.iterdir()} - _IGNORED_FILES
        if names and USERS_LOCK not in names:
            raise SetupError(
                f"The data folder {self.path} holds files that are not the proxy's. "
                "Choose an empty or a new folder with --data-dir."
            )

    def _hand_to_unprivileged_account(self) -> None:
        status = self.path.stat()
        uid, gid = status.st_uid, status.st_gid
        if uid == 0:
            account = unprivileged_account()
            uid, gid = account.pw_uid, account.pw_gid
        enter = ["/bin/sh", "-c", 'test -x "$0"', str(self.path.parent)]
        if subprocess.run(enter, user=uid, group=gid, extra_groups=[]).returncode != 0:
            raise SetupError(
                f"Postgres will not run as root, and its own account has no permission to reach "
                f"{self.path}. Choose a folder whose parents anyone may enter, such as "
                f"{default_data_dir()}, with --data-dir, or run the proxy as another user."
            )
        os.chown(self.path, uid, gid)
