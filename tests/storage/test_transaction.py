"""A transaction replaces a set of files atomically, and loses no other file."""

import errno
import json
import os
import random
import shutil
from itertools import count
from pathlib import Path

import pytest

from lit_adapt import UserError
from lit_adapt.formats.files import write_text
from lit_adapt.storage import manifest
from lit_adapt.storage.transaction import open_transaction, recover_transaction
from tests.support.processes import run_until_killed

SCOPE = ("results.json", "models")
FILE_NAMES = [
    "results.json",
    *(f"models/{arm}/{name}" for arm in "abc" for name in ("config", "weights", "x/y")),
]


def commit_files(directory, files, archived_prefixes=()):
    with open_transaction(directory) as transaction:
        transaction.archive(archived_prefixes)
        for arm in sorted({name.split("/")[1] for name in files if "/" in name}):
            transaction.reserve_directory(f"models/{arm}")
        for name, content in files.items():
            write_text(transaction.staging_directory / name, content)
        transaction.commit(SCOPE)


def read_files(directory, excluded_directories=(".lit-adapt", "previous")):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {
        str(path): (directory / path).read_text()
        for path in paths
        if path.parts[0] not in excluded_directories
    }


def create_scenario(directory, rng):
    """Fill `directory`. Return the new files, the prefixes to archive, and the contents to preserve."""
    old_files = {name: f"old {name}" for name in rng.sample(FILE_NAMES, 6)}
    commit_files(directory, old_files)
    user_file_names = [*rng.sample(FILE_NAMES, 2), "NOTES.txt", f"models/{rng.choice('abc')}/.git/HEAD"]
    for name in user_file_names:
        write_text(directory / name, f"user {name}")
    archived_prefixes = [f"models/{rng.choice('abc')}"]
    contents = {
        content
        for name, content in read_files(directory).items()
        if name in user_file_names or name.startswith(archived_prefixes[0])
    }
    return {name: f"new {name}" for name in rng.sample(FILE_NAMES, 6)}, archived_prefixes, contents


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("seed", range(2))
def test_a_kill_at_any_point_leaves_the_old_set_or_the_new_one(tmp_path, seed):
    rng = random.Random(seed)
    template = tmp_path / "template"
    directory = tmp_path / "run"
    new_files, archived_prefixes, preserved_contents = create_scenario(template, rng)
    commit_files(shutil.copytree(template, directory), new_files, archived_prefixes)
    states = [read_files(template), read_files(directory)]
    assert {name: content for name, content in states[1].items() if "user" not in content} == new_files
    observed_states = set()
    call_index = 0
    was_killed = True
    while was_killed:
        shutil.rmtree(directory)
        shutil.copytree(template, directory)
        call_index += rng.randint(1, 12)
        was_killed = run_until_killed(
            lambda: commit_files(directory, new_files, archived_prefixes), call_index
        )
        assert not {"old", "new"} <= {content[:3] for content in read_files(directory).values()}
        run_until_killed(lambda: recover_transaction(directory), rng.randrange(40))
        recover_transaction(directory)
        observed_states.add(states.index(read_files(directory)))
        assert preserved_contents <= set(read_files(directory, [".lit-adapt"]).values())
        assert not (directory / ".lit-adapt/scratch").exists()
    assert observed_states == {0, 1}


@pytest.mark.parametrize("seed", range(4))
def test_a_failed_rename_restores_the_old_set_immediately(tmp_path, monkeypatch, seed):
    new_files, archived_prefixes, _ = create_scenario(tmp_path, random.Random(seed))
    expected_files = read_files(tmp_path, [".lit-adapt"])
    move = shutil.move
    for failing_index in count():
        call_indices = count()

        def move_or_fail(*paths, call_indices=call_indices, failing_index=failing_index):
            if next(call_indices) == failing_index:
                raise OSError(errno.ENOSPC, "full")
            move(*paths)

        monkeypatch.setattr(shutil, "move", move_or_fail)
        try:
            commit_files(tmp_path, new_files, archived_prefixes)
            break
        except OSError:
            assert read_files(tmp_path, [".lit-adapt"]) == expected_files
    assert failing_index > len(new_files)
    assert new_files.items() <= read_files(tmp_path).items()


def test_an_edit_is_detected_by_content_even_between_a_kill_and_the_next_command(tmp_path, monkeypatch):
    commit_files(tmp_path, {"results.json": "old"})
    with monkeypatch.context() as patch:
        patch.setattr("lit_adapt.storage.transaction._apply_moves", lambda *_: None)
        commit_files(tmp_path, {"results.json": "new"})
    path = tmp_path / "results.json"
    file_stat = path.stat()
    path.write_text("own")
    os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    recover_transaction(tmp_path)
    assert path.read_text() == "new"
    assert list(read_files(tmp_path / "previous").values()) == ["own"]


def test_an_unchanged_copy_is_not_read_and_another_source_is(tmp_path, monkeypatch):
    def copy_source(source_id):
        with open_transaction(tmp_path / "run") as transaction:
            transaction.copy_file(source, "models/a/weights", source_id)
            transaction.commit(SCOPE)

    (source := tmp_path / "weights").write_text("first")
    copy_source("stage-1")
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "compute_digest", lambda _: pytest.fail("hashed"))
        patch.setattr(shutil, "copyfile", lambda *_: pytest.fail("copied"))
        copy_source("stage-1")
    file_stat = source.stat()
    source.write_text("other")
    os.utime(source, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    copy_source("stage-2")
    assert read_files(tmp_path / "run", [".lit-adapt"]) == {"models/a/weights": "other"}


def test_a_subdirectory_may_be_a_link_to_another_file_system(tmp_path, monkeypatch):
    def fail_rename(*_):
        raise OSError(errno.EXDEV, "cross-device link")

    (tmp_path / "scratch").mkdir()
    (directory := tmp_path / "run").mkdir()
    (directory / "models").symlink_to(tmp_path / "scratch")
    monkeypatch.setattr(os, "rename", fail_rename)
    for arm in "ab":
        commit_files(directory, {f"models/{arm}/weights": arm})
    assert read_files(tmp_path / "scratch") == {"b/weights": "b"}


def test_a_manifest_cannot_name_a_file_outside_its_directory(tmp_path):
    commit_files(tmp_path / "run", {"results.json": "same"})
    (tmp_path / "outside").write_text("same")
    path = Path(tmp_path, "run/.lit-adapt/manifest.json")
    path.write_text(path.read_text().replace('"results.json"', json.dumps("models/../../outside")))
    with pytest.raises(UserError, match="outside its directory"):
        commit_files(tmp_path / "run", {})
    assert (tmp_path / "outside").exists()
