"""A real kube-apiserver and its etcd, on a lab host. No controllers run: tests write the slices."""

import http.client
import json
import socket
import ssl

from lbctl.lab.host import wait_for
from lbctl.lab.site import require_programs

PORT = 6443
SLICES = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"
ROLES = "/apis/rbac.authorization.k8s.io/v1/namespaces/default"
ADMIN_TOKEN = "admin-token"


class Cluster:
    def __init__(self, host, address):
        require_programs({"etcd": "etcd-server", "openssl": "openssl"})
        self._host, self.address, self.folder = host, address, host.directory
        self.url = f"https://{address}:{PORT}"
        self._certify("ca", "/CN=lab")
        signed = ("-CA", self.folder / "ca.crt", "-CAkey", self.folder / "ca.key")
        self._certify("server", "/CN=api", *signed, "-addext", f"subjectAltName=IP:{address}")
        self._certify("client", "/CN=balancer", *signed)
        (self.folder / "tokens").write_text(f"{ADMIN_TOKEN},admin,1,system:masters\n")
        host.start("etcd.log", "etcd", "--data-dir", self.folder / "etcd")
        self.start()
        wait_for(lambda: self._answers("/api/v1/namespaces/default"), "the default namespace")
        self._grant()

    def start(self):
        key = self.folder / "server.key"
        self._server = self._host.start(
            "apiserver.log",
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={self.address}",
            f"--secure-port={PORT}",
            f"--tls-cert-file={self.folder / 'server.crt'}",
            f"--tls-private-key-file={key}",
            f"--client-ca-file={self.folder / 'ca.crt'}",
            f"--token-auth-file={self.folder / 'tokens'}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://lab.test",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--endpoint-reconciler-type=none",
        )
        wait_for(lambda: self._answers("/readyz"), "kube-apiserver", 120)

    def stop(self):
        self._server.kill()
        self._server.wait()

    def call(self, method, path, body=None, media="application/json"):
        tls = ssl.create_default_context(cafile=self.folder / "ca.crt")
        connection = http.client.HTTPConnection("api")
        with self._host.network():
            plain = socket.create_connection((self.address, PORT), 30)
        with tls.wrap_socket(plain, server_hostname=self.address) as connection.sock:
            headers = {"Authorization": f"Bearer {ADMIN_TOKEN}", "Content-Type": media}
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            content = response.read()
        assert response.status < 300, content
        return content

    def put(self, name, endpoints, service="web"):
        """Creates or replaces a slice. `endpoints` maps addresses to their conditions."""
        piece = {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": service}},
            "addressType": "IPv6" if ":" in "".join(endpoints) else "IPv4",
            "endpoints": [{"addresses": [a], "conditions": c} for a, c in endpoints.items()],
        }
        path = f"{SLICES}/{name}?fieldManager=test&force=true"
        self.call("PATCH", path, piece, "application/apply-patch+yaml")

    def token(self, account):
        path = f"/api/v1/namespaces/default/serviceaccounts/{account}/token"
        return json.loads(self.call("POST", path, {"spec": {}}))["status"]["token"]

    def _grant(self):
        """The rights that the manual asks for, to a certificate and to one of two accounts."""
        for name in ("lbctl", "stranger"):
            self.call(
                "POST", "/api/v1/namespaces/default/serviceaccounts", {"metadata": {"name": name}}
            )
        named = {"metadata": {"name": "lbctl"}}
        rule = {
            "apiGroups": ["discovery.k8s.io"],
            "resources": ["endpointslices"],
            "verbs": ["list", "watch"],
        }
        self.call("POST", f"{ROLES}/roles", named | {"rules": [rule]})
        subjects = [
            {"kind": "User", "name": "balancer"},
            {"kind": "ServiceAccount", "name": "lbctl", "namespace": "default"},
        ]
        binding = {"roleRef": {"kind": "Role", "name": "lbctl"}, "subjects": subjects}
        self.call("POST", f"{ROLES}/rolebindings", named | binding)

    def _answers(self, path):
        assert self._server.poll() is None, (self.folder / "apiserver.log").read_text()[-2000:]
        try:
            return self.call("GET", path)
        except (OSError, AssertionError):
            return None

    def _certify(self, name, subject, *options):
        self._host.run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", subject),
            *("-keyout", self.folder / f"{name}.key", "-out", self.folder / f"{name}.crt"),
            *options,
        )
