"""URLs as providers hand them out, TLS, and what a person is told when either is wrong."""

import asyncio
import contextlib
import os
from urllib.parse import quote

import asyncpg
import pytest

from proxy.errors import SetupError
from proxy.store import errors
from proxy.store.address import DatabaseAddress
from proxy.store.database import Database, Unavailable
from tests import rig
from tests.rig.certificates import Authority
from tests.rig.cluster import as_unprivileged

PASSWORD = "p@ss/w:rd?#%+ é-secret"
DESCRIBE = """SELECT current_setting('application_name'), current_setting('search_path'), ssl
    FROM pg_stat_ssl WHERE pid = pg_backend_pid()"""


async def describe(url):
    with contextlib.closing(Database(url, timeout_s=rig.PATIENCE)) as database:
        [row] = await database.fetch(DESCRIBE)
        return dict(zip(("name", "search_path", "tls"), row, strict=True))


async def refusal(url):
    """The message that a command would end with."""
    with pytest.raises((SetupError, Unavailable)) as caught:
        await describe(url)
    if isinstance(caught.value, SetupError):
        return str(caught.value)
    assert caught.value.cure, f"it would wait for ever: {caught.value}"
    return f"{caught.value}. {caught.value.cure}"


async def test_urls_and_tls(folder, start, monkeypatch):
    authority, stranger = Authority(folder, "ours"), Authority(folder, "other").file
    certificate, key = authority.issue("server").values()
    key.chmod(0o600)
    for file in (certificate, key):
        os.chown(file, as_unprivileged().get("user", -1), -1)
    tls = {"ssl": "on", "ssl_cert_file": certificate, "ssl_key_file": key}
    async with rig.Cluster(password=PASSWORD, **tls) as cluster:
        url, secret = cluster.url, quote(PASSWORD, safe="")
        verified = f"?sslmode=verify-full&sslrootcert={authority.file}"
        as_options = f"host=127.0.0.1,127.0.0.1&port={rig.free_port()},{cluster.port}"
        for given, expected in {
            url + verified: {"tls": True, "name": "idempotency-proxy"},
            url + verified.replace("sslmode", "ssl"): {"tls": True},
            url + "?sslmode=allow&ssl=require": {"tls": True},
            url + "?sslmode=allow&channel_binding=require": {"tls": True},
            url + "?gssencmode=disable&dbname=postgres&host=127.0.0.1": {"tls": True},
            url.replace("127.0.0.1", "absent.invalid") + "?hostaddr=127.0.0.1": {"tls": True},
            url.replace("%2B", "+") + "?application_name=a+b": {"name": "a+b"},
            url.replace(f":{secret}", "") + "?password=" + secret.replace("%2B", "+"): {
                "tls": True
            },
            url + "?options=-c+search_path%3Dshop": {"search_path": "shop"},
            url + "?sslmode=disable": {"tls": False},
            url.replace("postgresql:", "postgres:") + "?sslmode=require": {"tls": True},
            url.replace("%40", "@") + "?ssl=true": {"tls": True},
            url + "?sslmode=require&channel_binding=require": {"tls": True},
            url + "?connect_timeout=10&application_name=my%20shop": {"name": "my shop"},
            url + "?connect_timeout=-1&keepalives=1&target_session_attrs=any": {"tls": True},
            url + "?pgbouncer=true&connection_limit=1&schema=shop": {"search_path": "shop"},
            url + "?options=-c%20search_path%3Dshop": {"search_path": "shop"},
            f"postgresql:///postgres?{as_options}&user=postgres&password={secret}": {"tls": True},
        }.items():
            assert expected.items() <= (await describe(given)).items(), given

        monkeypatch.delenv("PGPASSWORD", raising=False)
        for given, expected in {
            url + f"?sslmode=verify-full&sslrootcert={stranger}": "certificate verify failed",
            url + "?sslrootcert=system": "certificate verify failed",
            url.replace("127.0.0.1", "localhost") + verified: "not valid for 'localhost'",
            url + f"?sslmode=verify-full&sslrootcert={folder}/absent": "cannot be read",
            url + f"?sslmode=verify-full&sslrootcert={key}": "PEM",
            url + f"?sslrootcert=system&sslcert={stranger}&sslkey={key}": "sslkey",
            url + "?sslmode=sometimes": "Correct the options",
            url + "?colour=blue": "Correct the options",
            url.replace(f":{secret}", ""): "password",
            url.replace(secret, PASSWORD): "escape",
            url.replace(str(cluster.port), "99999"): "malformed",
            "postgresql:///postgres?host=127.0.0.1&port=none": "port",
        }.items():
            message = await refusal(given)
            assert expected in message and "secret" not in message, given

        monkeypatch.setenv("SSL_CERT_FILE", str(authority.file))
        assert (await describe(url + "?sslrootcert=system"))["tls"]
        with monkeypatch.context() as patch:
            patch.setenv("PGSSLROOTCERT", "system")
            assert (await describe(url))["tls"]
            assert "not valid for" in await refusal(url.replace("127.0.0.1", "localhost"))

        proxy = await start(database={"url": url + verified})
        assert (await proxy.pay("key")).status == 201
        assert (await proxy.pay("key")).replayed


URL = "postgresql://shop:secret@db/keys"


@pytest.mark.parametrize(
    "query",
    [
        "dbname=other",
        "database=other",
        "host=other",
        "port=6432",
        "user=other",
        "password=other-secret",
        "gssencmode=require",
        "require_auth=scram-sha-256",
        "ssl=perhaps",
        "ssl=require&sslmode=disable",
        "channel_binding=require&sslmode=disable",
        "hostaddr=db",
        "hostaddr=127.0.0.1&sslmode=verify-full",
    ],
)
def test_an_option_that_cannot_be_obeyed_is_refused_by_name(query):
    with pytest.raises(SetupError, match=query.partition("=")[0]) as caught:
        DatabaseAddress.parse(f"{URL}?{query}")
    assert "secret" not in str(caught.value)


def test_libpqs_variables(monkeypatch):
    for name, value in (("PGCHANNELBINDING", "require"), ("PGREQUIRESSL", "1")):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert "sslmode=require" in DatabaseAddress.parse(URL).urls[0]
    for name, value in (("PGGSSENCMODE", "require"), ("PGHOSTADDR", "127.0.0.1")):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            with pytest.raises(SetupError, match=name):
                DatabaseAddress.parse(URL)
            assert DatabaseAddress.parse("postgresql:///keys?host=/run/pg").hosts == ("/run/pg",)


def test_related_addresses():
    parse = DatabaseAddress.parse
    address = parse(URL)
    assert address.is_same_but_for_password(parse(URL.replace("secret", "new")))
    for other in (URL + "2", URL.replace("shop", "bank"), URL + "?sslrootcert=system"):
        assert not address.is_same_but_for_password(parse(other))
    assert address.at("::1", 9701).urls == parse(URL.replace("@db", "@[::1]:9701")).urls
    assert "secret" not in repr(address)


def test_rds_proxys_refusal_of_settings_has_a_cure():
    for what in ("command-line options", "the option statement_timeout"):
        text = f"Feature not supported: RDS Proxy currently doesn\u2019t support {what}."
        assert "pooler: true" in errors.suggested_fix(asyncpg.FeatureNotSupportedError(text))


async def test_a_start_that_waiting_cannot_cure_ends_with_one_message(start):
    async with rig.Cluster(password="right-secret") as cluster:
        await rig.sql(cluster.url, "CREATE TABLE idempotency_records (theirs text)")
        cases = {
            cluster.url.replace("right", "wrong"): ("authentication failed", "user and password"),
            cluster.url + "_typo": ('"postgres_typo" does not exist', "Create that database"),
            cluster.url + "?sslmode=require": ("rejected SSL", "sslmode"),
            cluster.url: ('"idempotency_records" already exists', "search_path"),
        }
        proxies = [await start(database={"url": url}, ready=False) for url in cases]
        assert await asyncio.gather(*(proxy.ended() for proxy in proxies)) == [1] * len(cases)
        for proxy, (cause, cure) in zip(proxies, cases.values(), strict=True):
            assert proxy.log.count(cause) == 1 and cure in proxy.log
            assert "Traceback" not in proxy.log and "-secret" not in proxy.log
