"""What a snapshot copies, links and hides, and which changes it notices."""

import os
import shutil

import pytest

from repromatrix.errors import HarnessError
from repromatrix.run.snapshot import COPY_BYTES, COPY_FILES, FileSnapshot

LARGE = COPY_BYTES + 1


def take(project, hidden=(), unhashed=()):
    return FileSnapshot.take(project.folder, set(hidden), set(unhashed))


def write_large(project, name):
    os.truncate(path := project.write(name), LARGE)
    return path


@pytest.mark.parametrize(
    ("pattern", "number", "size"),
    [
        ("{}.wav", 20, 3 << 20),
        ("speaker{}/a.wav", 20, 3 << 20),
        ("checkout/{}.wav", 20, 3 << 20),
        ("{}.jpg", 1500, 1),
        ("class{}/a.jpg", 700, 1),
    ],
)
def test_data_is_linked_and_code_is_copied(project, tmp_path, pattern, number, size):
    data = [pattern.format(n) for n in range(number)]
    for name in data:
        os.truncate(project.write(name), size)
    project.write("checkout/.git/config")
    project.write("zz/helper.py", "#" * 1000)
    project.write("zz.py", "#" * 1000)
    files = FileSnapshot.take(project.folder, set(), set())
    held = [content for name, content in files.contents.items() if name in data]
    assert len(held) <= COPY_FILES
    assert sum(map(len, held)) <= COPY_BYTES
    assert {"zz.py", "zz/helper.py"} <= files.contents.keys()
    files.populate(work := tmp_path / "work", [])
    assert {(work / name).stat().st_size for name in data} == {size}
    assert not (work / "checkout/.git").exists()


def test_a_cell_gets_the_files_and_modes_of_the_start(project, tmp_path):
    project.write("bin/job.sh", "before").chmod(0o755)
    (project.folder / "job").symlink_to(project.folder / "bin/job.sh")
    files = take(project)
    project.write("bin/job.sh", "after")
    files.populate(work := tmp_path / "work", [])
    assert (work / "job").read_text() == "before"
    assert os.access(work / "job", os.X_OK)
    files.require_unchanged()


def test_the_digest_follows_contents_and_modes_but_not_the_place(project, tmp_path):
    script, matrix = project.write("a.sh", "1"), project.matrix("one")
    first = take(project, unhashed=[matrix])
    project.matrix("two")
    assert take(project, unhashed=[matrix]).digest == first.digest
    copy = shutil.copytree(project.folder, tmp_path / "copy")
    assert FileSnapshot.take(copy, set(), {copy / matrix.name}).digest == first.digest
    digests = {first.digest}
    script.chmod(0o755)
    digests.add(take(project, unhashed=[matrix]).digest)
    script.write_text("2")
    digests.add(take(project, unhashed=[matrix]).digest)
    assert len(digests) == 3


def test_a_change_to_linked_data_is_noticed_but_a_growing_log_is_not(project):
    large, log = write_large(project, "data/large.bin"), project.write("data/train.log", "1")
    files = take(project)
    assert files.layout.links == ["data"]
    log.write_text("12")
    project.write("data/__pycache__/a.pyc")
    files.require_unchanged()
    os.utime(large, (1, 1))
    with pytest.raises(HarnessError, match="data changed"):
        files.require_unchanged()
    assert take(project).version != files.version
    assert take(project).hashes == files.hashes


def test_the_hash_of_linked_data_covers_its_code_and_a_sample_of_the_rest(project):
    large = write_large(project, "data/large.bin")
    hashes = set()
    for code, first_byte in (("a", b"a"), ("b", b"a"), ("b", b"b")):
        project.write("data/load.py", code)
        with large.open("r+b") as file:
            file.write(first_byte)
        hashes.add(take(project).hashes["data"])
    assert len(hashes) == 3


def test_a_large_folder_with_a_secret_is_not_linked_whole(project):
    write_large(project, "data/large.bin")
    project.write("data/.env.local")
    assert take(project).layout.links == ["data/large.bin"]


def test_symbolic_links_are_told_apart_by_where_they_lead(project, tmp_path):
    project.write("a.txt")
    (tmp_path / "rows.csv").write_text("1")
    (tmp_path / "mounted").mkdir()
    targets = {
        "inside": "a.txt",
        "outside": tmp_path / "rows.csv",
        "up": "..",
        "mount": tmp_path / "mounted",
        "broken": tmp_path / "gone",
    }
    for name, target in targets.items():
        (project.folder / name).symlink_to(target)
    files = take(project, hidden=[tmp_path / "mounted"])
    assert sorted(files.outward_links()) == ["outside", "up"]
    assert files.upward_links() == ["up"]
    assert (files.linked(with_outside=True), files.linked(with_outside=False)) == (["outside"], [])
    assert files.hashes.keys() == {"a.txt", "outside"}


def test_a_mount_in_the_folder_is_a_link_at_its_own_place(project, tmp_path):
    mount = project.write("out/runs/old.txt").parent
    files = take(project, hidden=[mount])
    files.populate(work := tmp_path / "work", [mount, project.folder, tmp_path])
    assert not files.contents
    assert (work / "out/runs").readlink() == mount


def test_one_path_in_a_linked_folder_can_be_copied_alone(project, tmp_path):
    large = write_large(project, "data/large.bin")
    small = project.write("data/small.txt", "theirs")
    take(project).populate(work := tmp_path / "work", [], ["data/small.txt", "data/new.txt"])
    for name in ("small.txt", "new.txt"):
        (work / "data" / name).write_text("ours")
    assert (work / "data/large.bin").readlink() == large
    assert small.read_text() == "theirs"
    assert not (project.folder / "data/new.txt").exists()


def test_no_link_in_a_copied_folder_leads_back(project, tmp_path):
    large, notes = write_large(project, "data/large.bin"), project.write("notes.txt")
    (project.folder / "data/latest").symlink_to(large)
    (project.folder / "data/notes").symlink_to(notes)
    take(project).populate(work := tmp_path / "work", [], ["data"])
    assert (work / "data/latest").readlink() == work / "data/large.bin"
    assert (work / "data/notes").readlink() == work / "notes.txt"


def test_many_links_share_one_mount_in_which_all_else_is_hidden(project):
    write_large(project, "0.bin")
    secret, mount = project.write(".env"), project.write("out/a").parent
    assert take(project).shared_paths([]) == ([f"{project.folder}/0.bin"], [])
    for number in range(40):
        write_large(project, f"{number}.bin")
    files = take(project, hidden=[mount])
    late = project.write("late.txt")
    shared, hidden = files.shared_paths([str(mount)])
    assert (shared, sorted(hidden)) == ([str(project.folder)], [str(secret), str(late)])
