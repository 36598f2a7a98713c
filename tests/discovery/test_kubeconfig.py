"""Reading kubeconfig files. tests/kubernetes uses the result against a real server."""

import json

import pytest

from lbctl.discovery import kubeconfig
from lbctl.errors import LbctlError

SECRET = "s3cret"
PLUGIN = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh"}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    return tmp_path / "config"


def text(user, server="https://api.lab.test"):
    return json.dumps(
        {
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": server}}],
            "users": [{"name": "u", "user": user}],
        }
    )


def test_files_merge_and_a_rotated_token_is_read(path, monkeypatch):
    path.write_text(text({"tokenFile": "token", "token": "stale"}))
    other = path.with_name("other")
    other.write_text(
        "contexts:\n- name: far\n  context: {cluster: d, user: u}\n"
        "clusters:\n- name: d\n  cluster:\n    server: https://far.lab.test/\n"
    )
    monkeypatch.setenv("KUBECONFIG", f"{path.with_name('absent')}:{other}:{path}")
    for token in ("first", "second"):
        path.with_name("token").write_text(token + "\n")
        access = kubeconfig.load("far")
        assert (access.server, access.authorization) == ("https://far.lab.test", f"Bearer {token}")
    assert kubeconfig.load(None).server == "https://api.lab.test"
    with pytest.raises(LbctlError, match="has no context 'near'"):
        kubeconfig.load("near")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text({"exec": {"command": "true", "args": [SECRET]}}), "malformed"),
        (text({"exec": {**PLUGIN, "args": ["-c", "exit 3", SECRET]}}), "process returned 3"),
        (text({"token": SECRET}, "http://api.lab.test"), "in the clear"),
        (text({}, f"https://me:{SECRET}@api.lab.test"), "https://HOST:PORT"),
        (text({"token": f"{SECRET}\nmore"}), "characters that no token has"),
        (text({"tokenFile": "absent"}), "cannot read .*absent"),
        (text({"client-key-data": "c2VjcmV0"}), "not unencrypted PEM"),
        (f"users: [token: {SECRET}", "malformed"),
        (f"- {SECRET}", "malformed"),
        ("", "no current-context"),
    ],
)
def test_a_bad_file_is_explained_and_not_quoted(path, content, message):
    path.write_text(content)
    with pytest.raises(LbctlError, match=message) as refusal:
        kubeconfig.load(None)
    assert SECRET not in str(refusal.value)


def test_a_plugin_is_asked_once_for_as_long_as_its_token_lasts(path):
    status = {"token": SECRET, "expirationTimestamp": "2999-01-01T00:00:00Z"}
    answer = json.dumps({**PLUGIN, "kind": "ExecCredential", "status": status})
    script = f"echo >> {path}.calls; echo '{answer}'"
    path.write_text(text({"exec": {**PLUGIN, "args": ["-c", script]}}))
    assert {kubeconfig.load(None).authorization for _ in range(3)} == {f"Bearer {SECRET}"}
    assert path.with_suffix(".calls").read_text() == "\n"
