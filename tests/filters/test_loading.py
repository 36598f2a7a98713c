"""Filters as they are configured, loaded and chained, with no interface."""

import os
import struct

import pytest

from lbctl import LbctlError
from lbctl.config import schema
from lbctl.config.filters import MAX_FILTERS, Filter
from lbctl.filters.installed import Filters, stages
from lbctl.kernel import chain
from lbctl.kernel.chain import Stage
from lbctl.lab.host import Host
from tests.filters.samples import EXAMPLE, UNSAFE, build, function

ABORTED, DROP, PASS, TX = range(4)
TAIL_CALLER = """
int callee(struct xdp_md *ctx);
struct {
    int (*type)[BPF_MAP_TYPE_PROG_ARRAY];
    int (*max_entries)[1];
    int (*key_size)[4];
    int (*values[])(struct xdp_md *);
} jumps __attribute__((section(".maps"), used)) = {.values = {callee}};
"""


@pytest.fixture
def directory(tmp_path):
    host = Host("pins", tmp_path)
    yield host.path("/sys/fs/bpf")
    host.close()


def install(filters, *entries):
    specs = tuple(map(Filter.model_validate, entries))
    filters.commit(filters.load(specs))
    return filters.current


def udp_from(port, size=64):
    header = bytes(12) + b"\x08\x00\x45" + bytes(8) + b"\x11" + bytes(10)
    return (header + struct.pack("!H", port)).ljust(size, b"\0")


@pytest.mark.parametrize(
    ("filters", "words"),
    [
        ('["x.o"]', 'starts with "/"'),
        ("[{}]", "give either object"),
        ('[{ object = "/x.o", source = "/x.c" }]', "give either object"),
        ('[{ object = "/x.o", cflags = ["-O1"] }]', "remove cflags"),
        ('[{ objcet = "/x.o" }]', "did you mean object"),
        ('[{ object = "/x.o", name = "../y" }]', "letters, digits"),
        ('["/a/x.o", "/b/x.bpf.c"]', "two filters are called x"),
        ("[7]", "write a table"),
        (str([f"/{n}.o" for n in range(MAX_FILTERS + 1)]), "at most 16"),
    ],
)
def test_a_bad_entry_is_refused(filters, words):
    with pytest.raises(LbctlError, match=f"node.filters.*{words}"):
        schema.parse(f'[node]\ninterface = "eth0"\nfilters = {filters}', "file")


def test_the_longest_chain_stops_at_the_first_verdict_that_is_not_pass(directory, tmp_path):
    echo = (
        "char *at = (void *)(long)ctx->data; return at + 1 > (char *)(long)ctx->data_end ? 0 : *at;"
    )
    passing = build(tmp_path / "passing.o", function("return XDP_PASS;", section="prog"))
    entries = [{"object": passing, "name": f"p{n}"} for n in range(MAX_FILTERS)]
    last = build(tmp_path / "last.o", function("return XDP_REDIRECT;"))
    filters = Filters(directory)
    *ahead, final = install(filters, *entries, build(tmp_path / "echo.o", function(echo)), last)
    program = chain.assemble([*stages(ahead), Stage(final.program)], [directory])

    verdicts = [program.run(bytes([n]) * 64)[0] for n in (ABORTED, DROP, DROP, PASS, TX, 99)]
    assert verdicts == [ABORTED, DROP, DROP, 4, TX, 99]
    first, *_, decider, _ = (each["verdicts"] for each in filters.status())
    assert first == {"aborted": 0, "drop": 0, "pass": 6, "tx": 0, "redirect": 0}
    assert decider == {"aborted": 2, "drop": 2, "pass": 1, "tx": 1, "redirect": 0}


def test_a_filter_that_declares_no_frags_sees_the_start_of_a_jumbo_frame(directory, tmp_path):
    seen = function("long n = ctx->data_end - ctx->data; return n > 3000 && n < 4096 ? 3 : 0;")
    example = build(tmp_path / "example.o", EXAMPLE.read_text().replace("xdp.frags", "xdp"))
    loaded = install(Filters(directory), example, build(tmp_path / "seen.o", seen))
    program = chain.assemble(stages(loaded), [directory])
    assert program.run(udp_from(11211, 9000))[0] == DROP
    assert program.run(frame := udp_from(53, 9000)) == (TX, frame)


def test_a_filter_may_make_tail_calls_of_its_own(directory, tmp_path):
    jump = "((long (*)(void *, void *, int))BPF_FUNC_tail_call)(ctx, &jumps, 0); return XDP_DROP;"
    text = function("return XDP_PASS;", "callee") + TAIL_CALLER + function(jump)
    path = build(tmp_path / "caller.o", text)
    with pytest.raises(LbctlError, match="several programs; set program to one of: callee, sample"):
        install(Filters(directory), path)
    last = build(tmp_path / "last.o", function("return XDP_TX;"))
    install(Filters(directory), {"object": path, "program": "sample"}, last)
    program = chain.assemble(stages(Filters(directory).current), [directory])
    assert program.run(bytes(64))[0] == TX


def test_a_new_version_keeps_the_maps_that_still_fit(directory, tmp_path):
    path, text, key = tmp_path / "example.o", EXAMPLE.read_text(), struct.pack("H", 123)
    (first,) = install(Filters(directory), build(path, text))
    first.maps["ports"].put(key, bytes(8))
    (same,) = install(Filters(directory), str(path))
    assert same.program.id == first.program.id

    (second,) = install(Filters(directory), build(path, text, "-DALWAYS=19"))
    assert [second.program.run(udp_from(port))[0] for port in (19, 123, 11211)] == [
        DROP,
        DROP,
        PASS,
    ]
    (third,) = install(Filters(directory), build(path, text.replace("1024", "2048")))
    assert third.program.run(udp_from(123))[0] == PASS
    install(Filters(directory))
    assert not any((directory / "filters").iterdir())


def test_what_cannot_be_loaded_is_refused_with_the_cause(directory, tmp_path):
    os.mkfifo(tmp_path / "pipe.o")
    sample = build(tmp_path / "sample.o", function("return XDP_PASS;"))
    for entry, words in (
        (f"{tmp_path}/absent.o", "filter absent .*: there is no such file"),
        (f"{tmp_path}/pipe.o", "not a regular file"),
        ({"object": str(EXAMPLE)}, "not a BPF object"),
        ({"object": sample, "program": "other"}, "no XDP program other; .* one of: sample"),
        (build(tmp_path / "tc.o", function("return 0;", section="tc")), "no XDP program"),
        (
            build(tmp_path / "unsafe.o", function(UNSAFE)),
            "(?s)refuses it.*invalid access to packet",
        ),
    ):
        with pytest.raises(LbctlError, match=words):
            install(Filters(directory), entry)
    assert Filters(directory).status() == []
