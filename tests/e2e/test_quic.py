"""Real QUIC connections that change address and balancer."""

import contextlib
import os
import select
import socket
import ssl
import time

import pytest
from aioquic.buffer import Buffer
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.connection import QuicConnection
from aioquic.quic.events import StreamDataReceived
from aioquic.quic.packet import QuicPacketType, pull_quic_header

from lbctl.lab.host import wait_for
from lbctl.lab.site import CLIENTS, Site
from tests.conftest import SMALL_TABLES, service
from tests.e2e.features import configure, explained, own_address
from tests.e2e.helpers import VIPS

PORT, ID_BYTES = 443, 8
ELSEWHERE = dict(zip(VIPS, (f"{CLIENTS.ipv4}99", f"{CLIENTS.ipv6}99"), strict=True))
SERVER_IDS = {"be1": 1, "be2": 0x0100, "be3": 0xABCD}


class Routable(QuicConnection):
    """aioquic has no hook for connection IDs, so each is rewritten before it is sent."""

    def __init__(self, server_id, **options):
        super().__init__(**options)
        self._head = bytes([ID_BYTES - 1]) + server_id.to_bytes(2)
        self._stamp()
        self.host_cid = self._local_initial_source_connection_id = self._host_cids[0].cid

    def _replenish_connection_ids(self):
        super()._replenish_connection_ids()
        self._stamp()

    def _stamp(self):
        for each in self._host_cids:
            if not each.cid.startswith(self._head):
                each.cid = self._head + os.urandom(ID_BYTES - len(self._head))

    def has(self, cid):
        return cid == self.original_destination_connection_id or any(
            cid == each.cid for each in self._host_cids
        )


def flush(connection, through):
    if (due := connection.get_timer()) is not None and due <= time.time():
        connection.handle_timer(time.time())
    for datagram, address in connection.datagrams_to_send(time.time()):
        through.sendto(datagram, address)
    return [e for e in iter(connection.next_event, None) if isinstance(e, StreamDataReceived)]


class Server:
    """Answers each stream with its name."""

    def __init__(self, backend, vip, certificate):
        self.name, self.connections, self.strays = backend.name, [], 0
        self.socket = backend.socket(vip, socket.SOCK_DGRAM)
        self.socket.bind((vip, PORT))
        self._configuration = QuicConfiguration(is_client=False, connection_id_length=ID_BYTES)
        self._configuration.load_cert_chain(*certificate)

    def receive(self):
        datagram, client = self.socket.recvfrom(1 << 16)
        header = pull_quic_header(Buffer(data=datagram), ID_BYTES)
        found = next((c for c in self.connections if c.has(header.destination_cid)), None)
        if not found and header.packet_type == QuicPacketType.INITIAL:
            found = Routable(
                SERVER_IDS[self.name],
                configuration=self._configuration,
                original_destination_connection_id=header.destination_cid,
            )
            self.connections.append(found)
        if found:
            found.receive_datagram(datagram, client, time.time())
        self.strays += not found

    def send(self):
        for connection in self.connections:
            for event in flush(connection, self.socket):
                connection.send_stream_data(event.stream_id, self.name.encode(), end_stream=True)


class Visitor:
    def __init__(self, site, vip, servers):
        self._site, self._vip, self._servers = site, vip, servers
        self.move(own_address(site.client, vip), 0)
        self.quic = QuicConnection(configuration=QuicConfiguration(verify_mode=ssl.CERT_NONE))
        self.quic.connect((vip, PORT), time.time())

    def move(self, address, port):
        self.socket = self._site.client.socket(self._vip, socket.SOCK_DGRAM)
        self.socket.bind((address, port))

    def ask(self):
        """The server that answers, or "stray" if the question reaches one that cannot."""
        self.quic.send_stream_data(self.quic.get_next_available_stream_id(), b"?", end_stream=True)
        return wait_for(self._turn, "an answer")

    def _turn(self):
        for server in self._servers:
            while select.select([server.socket], [], [], 0)[0]:
                server.receive()
            server.send()
        while select.select([self.socket], [], [], 0)[0]:
            self.quic.receive_datagram(self.socket.recv(1 << 16), (self._vip, PORT), time.time())
        answers = [event.data.decode() for event in flush(self.quic, self.socket)]
        return "stray" if any(s.strays for s in self._servers) else next(iter(answers), None)


@pytest.fixture(scope="module")
def lab():
    with Site() as site:
        for _ in SERVER_IDS:
            site.add_backend()
        for _ in range(2):
            balancer = site.add_balancer()
            balancer.configure(SMALL_TABLES)
            balancer.start_daemon()
        site.client.ip(*(f"address add {each} dev eth0" for each in ELSEWHERE.values()))
        site.certificate = site.directory / "cert.pem", site.directory / "key.pem"
        site.client.sh(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=lab "
            "-out {} -keyout {}".format(*site.certificate)
        )
        yield site


@pytest.mark.parametrize("vip", VIPS)
@pytest.mark.parametrize("by_id", [True, False], ids=["by ID", "by hash"])
def test_a_connection_survives_a_new_address_and_balancer_only_by_its_id(lab, vip, by_id):
    first, second = lab.balancers
    names = {each.ipv4: each.name for each in lab.backends}
    backends = [f'{{ address = "{a}", server_id = {SERVER_IDS[n]} }}' for a, n in names.items()]
    extra = 'protocol = "udp"\n' + "quic = { server_id_length = 2 }" * by_id
    for balancer in lab.balancers:
        configure(balancer, SMALL_TABLES + service("h3", backends, port=PORT, extra=extra))
    lab.route_vips(first)

    def explained_backend(client):
        return names[explained(second, "udp", client, (vip, PORT))["backend"]]

    with contextlib.ExitStack() as stack:
        servers = [Server(backend, vip, lab.certificate) for backend in lab.backends]
        for server in servers:
            stack.enter_context(server.socket)
        visitor = Visitor(lab, vip, servers)
        owner = visitor.ask()
        assert visitor.ask() == owner in SERVER_IDS

        ports = range(20000, 20100) if by_id else range(21000, 21100)
        moved = next(c for p in ports if explained_backend(c := (ELSEWHERE[vip], p)) != owner)
        lab.route_vips(second)
        visitor.move(*moved)
        visitor.quic.change_connection_id()
        assert [visitor.ask(), visitor.ask()] == [owner if by_id else "stray"] * 2
        assert (explained_backend(moved) == owner) == by_id
