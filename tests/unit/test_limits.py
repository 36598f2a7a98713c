"""Input past a limit is refused before the work begins, and files are read within bounds."""

import json
import os
import threading
import tomllib
import tracemalloc
from pathlib import Path

import pytest
import tomlkit

from lbctl import LbctlError, files
from lbctl.config import schema
from lbctl.config.edits import Editor
from tests.conftest import service

NODE = '[node]\ninterface = "eth0"\n'
WEB = service("web", ["10.0.1.1"])


def many(count, extra="", backends=("10.0.1.1",)):
    return "".join(
        service(f"s{n}", backends, vip="203.0.113.1", port=n + 1, extra=extra) for n in range(count)
    )


PAST_A_LIMIT = {
    "line 3 is nested too deeply": lambda: "a" + ".a" * 8000 + " = 1",
    "nested too deeply; the limit is 16": lambda: "[" + ".".join(["'a'"] * 3000) + "]",
    "nested too deeply": lambda: "a = " + "{b=" * 300 + "1" + "}" * 300,
    "number or key past the limit": lambda: "hash_seed = 0x" + "f" * 5000,
    "500,000 tables and lists": lambda: "a = [" + "{}," * 600_000 + "]",
    "500,000 dots in keys": lambda: "a.b.c.d.e.f.g = 1\n" * 90_000,
    "1,000,000 keys": lambda: "a=1\n" * 1_000_001,
    "3,000,000 values": lambda: "a = [" + "1," * 3_000_001 + "]",
    "2,000,000 lines": lambda: "\n" * 2_000_001,
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_a_text_past_a_limit_never_reaches_the_parser(limit, monkeypatch):
    text = NODE + PAST_A_LIMIT[limit]()
    monkeypatch.delattr(tomllib, "loads")
    tracemalloc.start()
    try:
        with pytest.raises(LbctlError, match=limit):
            schema.parse(text, "file")
        assert tracemalloc.get_traced_memory()[1] < 4 * len(text) + 2**20
    finally:
        tracemalloc.stop()


def test_strings_and_comments_count_toward_no_limit():
    noise = "[{" * 20 + ".a" * 20 + "9" * 300
    check = f'check = {{ type = "http", body = """\\\\\\"{noise}\n[a]""" }} # {noise}'
    body = schema.parse(NODE + WEB + check, "file").services["web"].check.body
    assert body == f'\\"{noise}\n[a]'


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (lambda: many(4000, "table_size = 1048573"), "tables need 5.2 GiB"),
        (lambda: many(40, backends=["bad"] * 4000), "160000 backends are listed in all"),
        (lambda: WEB + f"steer = {[1] * 20_000}", "the limit is 16384"),
    ],
)
def test_limits_are_met_before_the_details(text, limit):
    with pytest.raises(LbctlError, match=limit) as caught:
        schema.parse(NODE + text(), "file")
    assert "\n" not in str(caught.value)


def test_a_refusal_is_short_however_much_is_wrong():
    keys = "".join(f'"{"k" * 200}{n}" = 1\n' for n in range(50))
    with pytest.raises(LbctlError, match="and more errors") as caught:
        schema.parse(NODE + many(200, keys), "file")
    assert len(str(caught.value)) < 100_000


@pytest.mark.parametrize(
    "values",
    [
        {"backends": ["10.0.1.1"] * 5000},
        {"deny": ["10.0.0.0/8"] * 900_000},
        {"check": dict.fromkeys(map(str, range(99)), 1)},
        {"port": json.loads("[" * 99 + "]" * 99)},
        {"port": 10**4000},
    ],
    ids=range(5),
)
def test_an_edit_past_a_limit_is_refused(values):
    editor = Editor(NODE + WEB, schema.parse(NODE + WEB, "file"))
    with pytest.raises(LbctlError, match=r"limit|too deeply|cannot be written"):
        editor.set_service("web", values)
        editor.draft.finish("file")


@pytest.mark.parametrize(
    "spell",
    [
        lambda k: "# '''\n" + many(60, "# kept", [f"10.0.1.{k}"]),
        lambda k: many(60, 'check = { type = "http", body = """x""" } # kept', [f"10.0.1.{k}"]),
        lambda k: (
            "[service]\n"
            + "".join(f's{n} = {{ vip = "203.0.113.{k}", port = {n + 1} }}\n' for n in range(60))
        ),
    ],
    ids=["quotes in a comment", "multi-line strings", "inline tables"],
)
def test_an_apply_parses_each_part_of_the_file_once(spell, monkeypatch):
    parsed, parse = [], tomlkit.parse
    monkeypatch.setattr(tomlkit, "parse", lambda text: parsed.append(len(text)) or parse(text))
    editor = Editor(file := NODE + spell(1), schema.parse(file, "file"))
    editor.replace_services(spell(2), "new")
    assert editor.draft.finish("file")[1] == schema.parse(NODE + spell(2), "new")
    assert 0 < sum(parsed) <= len(file)


def test_only_a_regular_file_of_a_bounded_size_is_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "file").write_bytes(b"12345")
    assert files.read(tmp_path / "file", 5) == b"12345"
    assert files.read("/proc/self/environ") == b""
    for path in (tmp_path / "pipe", "/dev/zero", tmp_path):
        with pytest.raises(OSError, match="not a regular file"):
            files.read(path)
    with pytest.raises(OSError, match="limit of 4 bytes"):
        files.read(tmp_path / "file", 4)


def test_a_file_system_that_hangs_is_given_up_on_and_asked_only_once():
    calls, back = [], threading.Event()
    for _ in range(3):
        with pytest.raises(OSError, match="does not answer"):
            files.in_time(lambda path: calls.append(path) or back.wait(), Path("/mnt/dead"))
    back.set()
    assert len(calls) == 1
