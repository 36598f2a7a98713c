"""The client and the ledger, against an etcd that demands certificates and a password."""

import asyncio
import contextlib
import subprocess
from types import SimpleNamespace

import pytest

from lbctl.config.fleet import Fleet
from lbctl.fleet import etcd, keys, revisions
from lbctl.fleet.failures import EtcdError
from lbctl.fleet.ledger import Ledger
from lbctl.fleet.mirror import Mirror
from lbctl.fleet.revisions import Head, Revision
from lbctl.lab.etcd import Etcd
from lbctl.lab.host import wait_for
from tests.fleet.helpers import shared_site

PASSWORD = "open sesame"


def certify(directory, name, subject, *extensions):
    signer = ("-CA", "ca.pem", "-CAkey", "ca.key") if extensions else ()
    command = ["openssl", "req", "-x509", "-nodes", "-subj", subject, *signer]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
    command += [word for each in extensions for word in ("-addext", each)]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)


@pytest.fixture(scope="module")
def lab():
    with shared_site() as site:
        cluster, files = Etcd(site), site.directory
        (member,) = cluster.members
        leaf = "basicConstraints=CA:FALSE"
        certify(files, "ca", "/CN=lab")
        certify(files, "server", "/O=etcd", leaf, f"subjectAltName=IP:{member.ipv4}")
        certify(files, "client", "/O=balancers", leaf)
        certify(files, "named", "/CN=lb1", leaf)
        (files / "password").write_text(PASSWORD + "\n")
        member.scheme = "https"
        member.options += ("--cert-file", files / "server.pem", "--key-file", files / "server.key")
        member.options += ("--client-cert-auth", "--trusted-ca-file", files / "ca.pem")
        member.options += ("--bcrypt-cost", "4")
        cluster.client_options = ("--cacert", files / "ca.pem", "--cert", files / "client.pem")
        cluster.client_options += ("--key", files / "client.key")
        cluster.start()
        cluster.ctl("user", "add", "root:secret")
        cluster.ctl("user", "add", f"lbctl:{PASSWORD}")
        cluster.ctl("role", "add", "lbctl")
        cluster.ctl("role", "grant-permission", "lbctl", "--prefix", "readwrite", "/site/")
        cluster.ctl("user", "grant-role", "lbctl", "lbctl")
        cluster.ctl("auth", "enable")
        cluster.client_options += ("--user", "root:secret")
        settings = {
            "etcd": [f"https://{member.ipv4}:1", member.url],
            "prefix": "/site",
            "ca_file": f"{files}/ca.pem",
            "cert_file": f"{files}/client.pem",
            "key_file": f"{files}/client.key",
            "user": "lbctl",
            "password_file": f"{files}/password",
        }
        yield SimpleNamespace(site=site, cluster=cluster, settings=settings, files=files)


def run(lab, scenario, **changes):
    async def main():
        settings = {k: v for k, v in (lab.settings | changes).items() if v is not None}
        async with contextlib.aclosing(etcd.Etcd(Fleet.model_validate(settings))) as client:
            return await scenario(client)

    with lab.site.client.network():
        return asyncio.run(main())


def failure(lab, **changes):
    with pytest.raises(EtcdError) as caught:
        run(lab, lambda client: client.get(["x"]), **changes)
    return str(caught.value)


@contextlib.contextmanager
def lone_etcd(lab, files, usages):
    """Another etcd, with certificates from the authority in `files`. Yields a client's settings."""
    (member,), leaf = lab.cluster.members, "basicConstraints=CA:FALSE"
    names = f"subjectAltName=IP:{member.ipv4}"
    certify(files, "server", "/O=etcd", leaf, names, f"extendedKeyUsage={usages}")
    certify(files, "client", "/O=balancers", leaf)
    url = f"https://{member.ipv4}:2579"
    process = member.start(
        *("lone.log", "etcd", "--data-dir", files / "data", "--listen-client-urls", url),
        *("--advertise-client-urls", url, "--listen-peer-urls", "http://127.0.0.1:2580"),
        *("--cert-file", files / "server.pem", "--key-file", files / "server.key"),
        *("--client-cert-auth", "--trusted-ca-file", files / "ca.pem"),
    )
    paths = {"ca_file": "ca.pem", "cert_file": "client.pem", "key_file": "client.key"}
    yield (
        dict.fromkeys(lab.settings) | {k: str(files / v) for k, v in paths.items()} | {"etcd": url}
    )
    process.kill()
    process.wait()


def revision(number, text):
    chunks = {revisions.name_of(chunk): chunk for chunk in revisions.cut({"web": text})}
    words = dict.fromkeys(("id", "user", "node", "summary"), text[:8])
    return Revision(
        Head(version=1, number=number, time=0, chunks=list(chunks), **words), {}, chunks
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"password_file": None, "password": "wrong guess"}, "check fleet.user and its password"),
        ({"password_file": None, "user": None}, "set fleet.user"),
        ({"password_file": "/nowhere"}, "fleet.password_file /nowhere"),
        ({"prefix": "/other"}, "under fleet.prefix"),
        ({"ca_file": None}, "check fleet.ca_file"),
        ({"cert_file": None, "key_file": None}, "unreachable"),
        ({"key_file": None}, "fleet.cert_file"),
    ],
)
def test_wrong_credentials_name_the_remedy_and_no_secret(lab, changes, words):
    with pytest.raises(EtcdError, match=words) as caught:
        run(lab, lambda client: client.get(["x"]), **changes)
    assert "guess" not in str(caught.value) and PASSWORD not in str(caught.value)


def test_a_certificate_with_a_common_name_is_explained(lab):
    named = {"cert_file": f"{lab.files}/named.pem", "key_file": f"{lab.files}/named.key"}
    with pytest.raises(EtcdError, match="no common name"):
        run(lab, lambda client: client.get(["x"]), **named)


def test_an_intermediate_is_an_authority_as_it_is_for_etcdctl(lab):
    (files := lab.files / "chain").mkdir()
    certify(files, "ca", "/CN=root")
    certify(files, "middle", "/CN=middle", "basicConstraints=CA:TRUE")
    for suffix in ("pem", "key"):
        (files / f"middle.{suffix}").replace(files / f"ca.{suffix}")
    with lone_etcd(lab, files, "serverAuth,clientAuth") as settings:
        assert run(lab, lambda client: client.get(["x"], patience=20), **settings) == {}


def test_a_server_certificate_that_the_gateway_cannot_use_is_explained(lab):
    (files := lab.files / "usage").mkdir()
    certify(files, "ca", "/CN=root")
    with lone_etcd(lab, files, "serverAuth") as settings:
        wait_for(lambda: "usage clientAuth" in failure(lab, **settings), "the remedy")


def test_a_gateway_that_is_off_is_explained(lab):
    url, (member,) = f"http://{lab.cluster.members[0].ipv4}:2479", lab.cluster.members
    (file := lab.files / "etcd.yml").write_text(
        f"data-dir: /run/off\nlisten-client-urls: {url}\nadvertise-client-urls: {url}\n"
        "listen-peer-urls: http://127.0.0.1:2480\nenable-grpc-gateway: false\n"
    )
    member.start("off.log", "etcd", "--config-file", file)
    plain = dict.fromkeys(lab.settings) | {"etcd": url}
    wait_for(lambda: "enable-grpc-gateway: true" in failure(lab, **plain), "the remedy")


def test_a_learner_in_the_list_is_passed_over():
    with shared_site() as site:
        cluster = Etcd(site, size=2)
        voter, learner = cluster.members
        cluster.members, learner.options = [voter], (*voter.options, "--initial-cluster-state")
        voter.options = ("--initial-cluster", f"{voter.name}={voter.peer_url}")
        cluster.start()
        cluster.ctl("member", "add", learner.name, "--learner", "--peer-urls", learner.peer_url)
        learner.options += ("existing",)
        learner.launch()
        lab = SimpleNamespace(site=site, settings={"etcd": [learner.url, voter.url]})
        wait_for(lambda: "promote it" in failure(lab, etcd=learner.url), "the learner")

        async def scenario(client):
            client.endpoint = learner.url
            return await client.get(["x"]), client.endpoint

        assert run(lab, scenario) == ({}, voter.url)


def test_a_mirror_refuses_more_than_it_may_hold(lab, monkeypatch):
    monkeypatch.setattr(etcd, "MAX_READ_KEYS", 50)

    async def scenario(client):
        await client.transact([etcd.put(f"m/{n}", b"x") for n in range(60)])
        mirror = Mirror(client, "m/")
        following = asyncio.create_task(mirror.run())
        assert await mirror.until(lambda: "more than the limit" in str(mirror.problem), 20)
        following.cancel()
        return mirror.entries

    assert run(lab, scenario, prefix="/site/many") == {}


def test_a_mirror_outlives_a_restart_that_voids_the_token_and_a_compaction(lab):
    async def scenario(client):
        many = [etcd.put(f"m/{n}", b"x") for n in range(2100)]
        for batch in etcd.batches([*many, etcd.put("other", b"")]):
            await client.transact(batch)
        mirror = Mirror(client, "m/")
        following = asyncio.create_task(mirror.run())
        assert await mirror.until(lambda: len(mirror.entries) == 2100, 20)
        await mirror.reach(await client.transact([etcd.put("m/0", large := b"y" * 10**6)]))
        assert mirror.entries["m/0"].value == large
        lab.cluster.kill()  # the loop stands still until all of this is done
        lab.cluster.start()
        lab.cluster.ctl("del", "/site/v1/m/1")
        lab.cluster.ctl("put", "/site/v1/m/new", "z")
        lab.cluster.ctl("compact", str(mirror.revision + 2))
        assert await mirror.until(lambda: "m/new" in mirror.entries, 20)
        assert "m/1" not in mirror.entries
        following.cancel()

    run(lab, scenario)


def test_a_commit_that_is_sent_twice_counts_once_and_a_rival_loses(lab):
    async def scenario(client):
        ledger = Ledger(client)
        basis = await ledger.basis()
        assert await ledger.commit(revision(1, "mine"), basis, ())
        assert await ledger.commit(revision(1, "mine"), basis, ())
        assert not await ledger.commit(revision(1, "theirs"), basis, ())
        assert [head.summary for head in await ledger.history()] == ["mine"]

    run(lab, scenario, prefix="/site/twice")


def test_a_sweep_takes_abandoned_chunks_and_fails_a_commit_that_counted_on_them(lab):
    async def scenario(client):
        ledger, large = Ledger(client), revision(2, "".join(map(str, range(500_000))))
        stale = await ledger.basis()
        assert await ledger.commit(revision(1, "first"), stale, ())
        assert not await ledger.commit(large, stale, ())
        assert len((await client.scan(keys.CHUNKS, keys_only=True))[0]) == 1 + len(large.chunks)
        basis = await ledger.basis()
        await ledger.sweep()
        assert len((await client.scan(keys.CHUNKS))[0]) == 1
        assert not await ledger.commit(large, basis, large.chunks)

    run(lab, scenario, prefix="/site/sweep")
