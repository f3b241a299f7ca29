"""The bounded folder of things that can be made again."""

import os
import shutil
from types import SimpleNamespace

import pytest

from jaxllm.files.store import Store


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store", limit=3500)


def test_an_entry_is_made_once(store):
    assert store.kept("key", lambda: b"first") == b"first"
    assert Store(store.folder, 0).kept("key", lambda: b"second") == b"first"
    assert store.get("other") is None


def test_the_first_version_is_still_read(store):
    store.folder.mkdir()
    (store.folder / "a4bdf4e564564cf8bbea0d63a05165e3").write_bytes(
        bytes.fromhex("6461746104000000000000001e5d7dd53f94b7e41000000000000000534e6a9111f9362d")
    )
    assert store.get("key") == b"data"


def test_parts_come_back_whatever_their_size(tmp_path):
    store, parts = Store(tmp_path, 1e7), [b"a", b"", os.urandom(600_001), b"last"]
    with store.writing("key", 600_006) as add:
        for part in parts:
            add(part)
    with store.reading("key") as entry:
        assert [entry.part(index) for index in (0, 1, 2, -1)] == parts


def test_every_damage_is_noticed_and_repaired(store):
    store.put("key", b"some data")
    [path] = store.folder.iterdir()
    sound = path.read_bytes()
    for at in range(len(sound)):
        flipped = sound[:at] + bytes([sound[at] ^ 0x80]) + sound[at + 1 :]
        for damaged in flipped, sound[:at], sound[at + 1 :], sound[:at] + b"?" + sound[at:-1]:
            path.write_bytes(damaged)
            assert store.get("key") is None or damaged == sound
    assert store.kept("key", lambda: b"some data") == b"some data"
    assert path.read_bytes() == sound


def test_an_entry_under_another_keys_name_is_not_used(store):
    store.put("a", b"1"), store.put("b", b"2")
    first, second = store.folder.iterdir()
    first.replace(second)
    assert store.get("a") is None and store.get("b") is None


def test_the_entries_used_longest_ago_make_room(store):
    for age, key in enumerate("abc"):
        before = set(store.folder.glob("*"))
        store.put(key, bytes(1000))
        os.utime(*set(store.folder.glob("*")) - before, (age, age))
    assert store.get("a")
    store.put("d", bytes(1000))
    store.put("too large", bytes(4000))
    assert [key for key in (*"abcd", "too large") if store.get(key)] == [*"acd"]


def test_a_nearly_full_disk_is_left_alone(store, monkeypatch):
    store.put("old", b"data")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    with pytest.raises(OSError, match="little room"), Store(store.folder, 100).writing("new", 4):
        pass
    assert store.get("old") == b"data"


def test_what_a_killed_writer_left_is_cleared_away(store):
    store.folder.mkdir()
    old, running = (store.folder / f".{name}.1.1.partial" for name in ("old", "running"))
    old.touch(), running.touch(), os.utime(old, (0, 0))
    (store.folder / "taken by another process").symlink_to("gone")
    store.put("key", b"data")
    assert store.get("key") and running.exists() and not old.exists()


def test_only_one_of_two_writers_takes_room(store):
    with store.writing("key", 5) as add:
        add(b"first")
        Store(store.folder, 100).put("key", b"second")
        assert store.get("key") is None
    assert store.get("key") == b"first"


def test_a_folder_that_cannot_be_made_only_costs_time(store):
    store.folder.write_text("a file in the way")
    assert store.kept("key", lambda: b"data") == b"data"
