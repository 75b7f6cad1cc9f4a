"""A remembered value counts only if it is whole, ours, and made under the same conditions."""

import os

import pytest

from drafthead.runtime.memo import Memo


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Memo("kind", "subject", 1).get(lambda: [10]) == [10]
    (only,) = (tmp_path / "drafthead").iterdir()
    return only


def test_a_value_is_kept_until_a_condition_changes_and_is_then_replaced(file):
    assert Memo("kind", "subject", 1).get(lambda: [20]) == [10]
    assert Memo("kind", "subject", 2).get(lambda: [20]) == [20]
    assert list(file.parent.iterdir()) == [file] and Memo("kind", "other", 2).read() is None


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda path: path.write_text(path.read_text().replace("[10]", "[11]")), id="edited"),
        pytest.param(lambda path: path.write_bytes(b"\xff\n\xff"), id="binary"),
        pytest.param(lambda path: path.write_text(""), id="empty"),
        pytest.param(lambda path: path.chmod(0o666), id="writable"),
        pytest.param(lambda path: path.unlink() or path.mkdir(), id="not replaceable"),
    ],
)
def test_a_damaged_or_exposed_value_is_computed_again(change, file):
    change(file)
    assert Memo("kind", "subject", 1).get(lambda: [20]) == [20]


def test_the_oldest_values_of_a_kind_make_room(file, monkeypatch):
    monkeypatch.setattr("drafthead.runtime.memo._BYTES_OF_A_KIND", 10_000)
    os.utime(file, (0, 0))
    Memo("kind", "second").write(2)
    Memo("other", "third").write(3)
    assert file.exists()
    Memo("kind", "fourth").write(4)
    assert not file.exists() and (Memo("kind", "second").read(), Memo("kind", "fourth").read()) == (2, 4)
