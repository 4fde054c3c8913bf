"""No name is really looked up here, and no socket reaches anything but these tests' own servers."""

import base64
import shutil
import socket
import ssl
import subprocess
import threading

import pytest

from ferrule.text import fetch
from ferrule.text.fetch import Fetcher, FetchError, is_public
from tests.vision.hosts import FILE, Host


def get(url, **options):
    defaults = {"folder": "", "hosts": None, "timeout": 60, "max_bytes": 2**20}
    return Fetcher(**defaults | options).fetch(url)


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """For each name, its addresses or a function that gives them."""
    names = {"127.0.0.1": ["127.0.0.1"], "pictures.test": ["127.0.0.1"], "in.test": ["127.0.0.2"]}

    def look_up(name, port, **_):
        if name not in names:
            raise socket.gaierror("unknown name")
        found = names[name]() if callable(names[name]) else names[name]
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (each, port)) for each in found]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return names


@pytest.fixture
def first_is_public(monkeypatch):
    """127.0.0.1 stands in for the internet, and 127.0.0.2 for the private network."""
    monkeypatch.setattr(fetch, "is_public", lambda address: address == "127.0.0.1")


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        *(
            (each, True)
            for each in ("8.8.8.8", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::808:808")
        ),
        *((each, False) for each in ("127.0.0.9", "10.1.2.3", "172.16.0.1", "192.168.1.1")),
        *((each, False) for each in ("0.0.0.0", "169.254.1.1", "100.64.0.1", "224.0.0.1")),
        *((each, False) for each in ("::", "::1", "fe80::1%lo", "fd00::1", "fec0::1", "ff0e::1")),
        *((each, False) for each in ("::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::a00:1")),
        ("2002:a00:1::", False),
    ],
)
def test_which_addresses_are_public(address, expected):
    assert is_public(address) is expected


@pytest.mark.parametrize("name", ["127.0.0.1", "pictures.test"])
def test_a_private_host_is_reached_only_if_it_is_listed(host, name):
    url = f"http://{name}:{host.port}/a"
    with pytest.raises(FetchError, match=r"not public.*--allowed-media-domains"):
        get(url)
    for others in ([], ["in.test"], [f"more.{name}"]):
        with pytest.raises(FetchError, match=r"--allowed-media-domains\) does not list"):
            get(url, hosts=others)
    assert host.num_connections == 0
    assert get(url, hosts=[name.upper()]) == FILE


@pytest.mark.usefixtures("first_is_public")
def test_a_name_is_refused_if_any_of_its_addresses_is_private(host, names):
    names["pictures.test"] = ["127.0.0.1", "127.0.0.2"]
    with pytest.raises(FetchError, match="not public"):
        get(f"http://pictures.test:{host.port}/a")
    assert host.num_connections == 0


@pytest.mark.usefixtures("first_is_public")
def test_the_address_that_was_checked_is_the_one_used(host, names):
    answers = [["127.0.0.1"]]
    names["pictures.test"] = answers.pop  # a second look-up fails
    assert get(f"http://pictures.test:{host.port}/é b?c=%20#d") == FILE
    assert host.requests == [(f"pictures.test:{host.port}", "/%C3%A9%20b?c=%20")]


@pytest.mark.usefixtures("first_is_public")
def test_each_redirect_is_checked(host, tmp_path):
    (tmp_path / "a").write_bytes(FILE)
    assert get(f"{host.url}/redirect?/a") == FILE
    with Host("127.0.0.2") as inner:
        url = f"{host.url}/redirect?http://in.test:{inner.port}/a"
        with pytest.raises(FetchError, match="not public"):
            get(url)
        with pytest.raises(FetchError, match="does not list"):
            get(url, hosts=["127.0.0.1"])
        assert inner.num_connections == 0
        assert get(url, hosts=["127.0.0.1", "in.test"]) == FILE
    with pytest.raises(FetchError, match="no http: or https: URL"):
        get(f"{host.url}/redirect?{(tmp_path / 'a').as_uri()}", folder=str(tmp_path))


@pytest.mark.parametrize(
    ("path", "error"),
    [
        ("missing", "status 404"),
        ("loop", "more than 5 redirects"),
        ("cut", "IncompleteRead"),
        ("huge", "more than 1048576 bytes.*--max-image-bytes"),
        ("endless", "more than 1048576 bytes"),
        ("other-protocol", r"\(BadStatusLine\)$"),
    ],
)
def test_bad_replies_are_refused(host, path, error):
    with pytest.raises(FetchError, match=error):
        get(f"{host.url}/{path}", hosts=["127.0.0.1"])


def test_a_reply_need_not_state_its_size(host):
    assert get(f"{host.url}/unsized", hosts=["127.0.0.1"], max_bytes=len(FILE)) == FILE


@pytest.mark.parametrize("path", ["held", "slow-headers", "slow-body"])
def test_the_time_limit_covers_all_of_a_prompts_downloads(host, path):
    fetcher = Fetcher(folder="", hosts=["127.0.0.1"], timeout=0.2, max_bytes=2**20)
    for each in (path, "a"):
        with pytest.raises(FetchError, match=r"within 0.2 seconds.*--image-fetch-timeout"):
            fetcher.fetch(f"{host.url}/{each}")
    assert "/a" not in [path for _, path in host.requests]


def test_the_time_limit_covers_the_resolver(names):
    released = threading.Event()
    names["pictures.test"] = lambda: released.wait() and []
    with pytest.raises(FetchError, match=r"within 0\.1 seconds"):
        get("http://pictures.test/a", timeout=0.1)
    released.set()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_https_checks_the_certificate_against_the_name(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    command += " -addext subjectAltName=DNS:pictures.test"
    subprocess.run(
        [*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    hosts = ["pictures.test", "127.0.0.1"]
    with Host(tls=tls) as host:
        url = f"https://pictures.test:{host.port}"
        with pytest.raises(FetchError, match="CERTIFICATE_VERIFY_FAILED"):
            get(f"{url}/a", hosts=hosts)
        monkeypatch.setattr(fetch, "_tls", lambda: ssl.create_default_context(cafile=certificate))
        assert get(f"{url}/a", hosts=hosts) == FILE
        with pytest.raises(FetchError, match="mismatch"):
            get(f"https://127.0.0.1:{host.port}/a", hosts=hosts)
        with pytest.raises(FetchError, match=r"within 0\.3 seconds"):
            get(f"{url}/slow-body", hosts=hosts, timeout=0.3)


def test_files_are_read_only_from_the_allowed_folder(tmp_path):
    (folder := tmp_path / "open").mkdir()
    (outside := tmp_path / "open-not").write_bytes(FILE)
    (inside := folder / "a b.png").write_bytes(FILE)
    (folder / "link").symlink_to(outside)
    (folder / "loop").symlink_to(folder / "loop")
    assert get(inside.as_uri(), folder=str(folder)) == FILE
    with pytest.raises(FetchError, match="--allowed-local-media-path"):
        get(inside.as_uri())
    with pytest.raises(FetchError, match="more than 9 bytes"):
        get(inside.as_uri(), folder=str(folder), max_bytes=9)
    for path in (outside, folder / "link", folder / ".." / outside.name, tmp_path / "absent"):
        with pytest.raises(FetchError, match="outside allowed_local_media_path"):
            get(path.as_uri(), folder=str(folder))
    for path in (folder, folder / "absent", folder / "loop"):
        with pytest.raises(FetchError, match="no file"):
            get(path.as_uri(), folder=str(folder))


@pytest.mark.parametrize("data", [FILE, FILE + b"a", FILE + b"ab"], ids=len)
def test_data_urls_as_clients_write_them(data):
    for text in (
        base64.b64encode(data).decode(),
        base64.encodebytes(data).decode(),
        base64.urlsafe_b64encode(data).decode().rstrip("="),
        base64.b64encode(data).decode().replace("+", "%2B"),
    ):
        assert get(f"data:image/png;base64,{text}") == data


@pytest.mark.parametrize(
    ("url", "error"),
    [
        ("cat.png", "not a data:, http:, https: or file: URL"),
        ("ftp://pictures.test/a", "not a data:"),
        ("http:///a", "no http: or https: URL"),
        ("http://pictures.test:port/a", "cannot be read"),
        ("http://[/a", "cannot be read"),
        ("http://unknown.test/a", "unknown name"),
        ("data:;base64,A", "cannot be read"),
        pytest.param("iVBOR" * 2000, "limit is 8192.*base64", id="bare base64"),
    ],
)
def test_malformed_urls_are_refused(url, error):
    with pytest.raises(FetchError, match=error):
        get(url)
