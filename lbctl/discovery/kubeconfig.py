"""How to reach a Kubernetes API server: from the balancer's kubeconfig, or its pod's account.

Only the daemon's environment says which files are read. Errors never quote them: they hold secrets.
"""

import base64
import contextlib
import importlib
import json
import os
import re
import ssl
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from lbctl import files
from lbctl.errors import LbctlError
from lbctl.tls import client_context

DEFAULT_FILE = Path("/etc/lbctl/kubeconfig")
POD_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_UNSUPPORTED = ("exec", "auth-provider", "username", "as", "proxy-url")

Entry = dict[str, Any]


@dataclass(frozen=True)
class Access:
    server: str
    tls: ssl.SSLContext
    tls_name: str | None
    token: str = field(repr=False)


def load(context: str | None) -> Access:
    """Reads the files afresh, since tokens and certificates are rotated."""
    paths = [Path(each) for each in os.environ.get("KUBECONFIG", "").split(":") if each]
    try:
        if paths or DEFAULT_FILE.exists():
            return _access(*_choose(paths or [DEFAULT_FILE], context))
        if "KUBERNETES_SERVICE_HOST" in os.environ and not context:
            return _in_pod()
    except ssl.SSLError:
        raise LbctlError("a certificate or key for Kubernetes is not unencrypted PEM") from None
    except OSError as error:
        raise LbctlError(f"cannot read {error.filename}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise LbctlError("the kubeconfig is malformed; try it with: kubectl config view") from None
    raise LbctlError(f"there is no kubeconfig; put one at {DEFAULT_FILE}, or set KUBECONFIG")


def _in_pod() -> Access:
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    cluster = {"server": server, "certificate-authority": "ca.crt", "folder": POD_ACCOUNT}
    return _access(cluster, {"tokenFile": "token", "folder": POD_ACCOUNT})


def _choose(paths: list[Path], wanted: str | None) -> tuple[Entry, Entry]:
    """A context's cluster and user. As with kubectl, the first file to define a name wins."""
    present = [path for path in paths if path.exists()] or paths
    parsed = [(path, _parse(files.read(path))) for path in present]

    def find(kind: str, name: str) -> Entry:
        for path, content in parsed:
            for entry in content.get(f"{kind}s") or ():
                if entry["name"] == name:
                    return {**(entry[kind] or {}), "folder": path.parent}
        raise LbctlError(f"{present[0]} has no {kind} {name!r}")

    current = (content.get("current-context") for _, content in parsed)
    if not (name := wanted or next(filter(None, current), None)):
        raise LbctlError(f"{present[0]} has no current-context; set discover.context")
    context = find("context", name)
    user = find("user", context["user"]) if context.get("user") else {}
    return find("cluster", context["cluster"]), user


@lru_cache(maxsize=8)
def _parse(content: bytes) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(content)
    try:
        yaml = importlib.import_module("yaml")
    except ImportError:
        raise LbctlError("a kubeconfig in YAML needs PyYAML; run: pip install pyyaml") from None
    try:
        return yaml.safe_load(content) or {}
    except yaml.YAMLError:
        raise ValueError from None


def _access(cluster: Entry, user: Entry) -> Access:
    for key in _UNSUPPORTED:
        if user.get(key) or cluster.get(key):
            raise LbctlError(
                f"lbctl does not use a kubeconfig's {key!r}; "
                "connect directly, with a token, a tokenFile or a client certificate"
            )
    if not re.fullmatch(r"https?://[^@\s?#]+", server := cluster["server"].rstrip("/")):
        raise LbctlError("write the kubeconfig's server as https://HOST:PORT")
    token = (_file(user, "tokenFile").decode() or user.get("token") or "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise LbctlError("the token for Kubernetes has characters that no token has")
    if token and not server.startswith("https:"):
        raise LbctlError(f"a token is not sent to {server} in the clear; use https")
    tls = client_context(
        _pem(cluster, "certificate-authority") or None,
        _pem(user, "client-certificate") + b"\n" + _pem(user, "client-key"),
        verify=cluster.get("insecure-skip-tls-verify") is not True,
    )
    return Access(server, tls, cluster.get("tls-server-name") or None, token)


def _file(entry: Entry, key: str) -> bytes:
    return files.read(Path(entry["folder"], entry[key])) if entry.get(key) else b""


def _pem(entry: Entry, key: str) -> bytes:
    return base64.b64decode(entry.get(f"{key}-data") or "") or _file(entry, key)
