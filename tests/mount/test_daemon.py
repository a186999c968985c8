"""Starting and stopping, and whose rights a job has."""

import os
import shutil
import tempfile
from pathlib import Path

import checkpoints as ck
import pytest
from harness import (
    BUILD,
    ROOT,
    Mount,
    descendants,
    is_alive,
    is_mounted,
    open_files,
    run,
    text,
    until,
)

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
SUBMIT = 'mkdir "$1"; printf "%s\\n" "$2" run > "$1/manifest"; cat "$1/wait"'


@as_root
def test_umount_with_finished_jobs_leaves_nothing(start, tmp_path):
    mount = start()
    mount.run(ck.small(tmp_path / "m.safetensors")).done()
    processes = descendants(mount.process.pid)
    assert len(processes) >= 2 and run("umount", mount.path).returncode == 0
    assert mount.process.wait(30) == 0
    assert not any(map(is_alive, processes))


def test_sigterm_unmounts(start, tmp_path):
    mount = start()
    mount.run(ck.small(tmp_path / "m.safetensors")).done()
    processes = descendants(mount.process.pid)
    mount.stop()
    assert not is_mounted(mount.path) and not any(map(is_alive, processes))


def test_in_the_background_it_returns_ready(tmp_path):
    (tmp_path / "a mount").mkdir()
    options = "rw,state_dir=state,host-adapters=2,nofail"
    started = run(BUILD / "shardfs", "none", "a mount", "-o", options, cwd=tmp_path)
    try:
        assert (started.returncode, started.stderr) == (0, "")
        assert text(tmp_path / "a mount/routes/default/state") == "valid"
        assert (tmp_path / "state/key").exists() and (tmp_path / "a mount/gpus/host1").exists()
        assert "already mounted" in run(BUILD / "shardfs", tmp_path / "a mount").stderr
    finally:
        run(*(["umount"] if os.geteuid() == 0 else ["fusermount3", "-u"]), tmp_path / "a mount")


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ([], "expected one mount point"),
        (["missing"], "missing: No such file"),
        (["--state-dir", "s", "file"], "not a directory"),
        (["--bogus", "m"], "--bogus is not an option"),
        (["--memory-limit", "lots", "m"], "--memory-limit: expected a size"),
        (["--host-adapters", "0", "m"], "from 1 to 64"),
        (["--state-dir", "file/state", "m"], "cannot write to the state directory"),
        (["--state-dir", "damaged", "m"], "key is damaged"),
    ],
)
def test_a_mount_that_cannot_start_says_why(tmp_path, arguments, phrase):
    for folder in ("m", "damaged"):
        (tmp_path / folder).mkdir()
    for file in ("file", "damaged/key"):
        (tmp_path / file).write_text("x")
    started = run(BUILD / "shardfs", *arguments, cwd=tmp_path)
    assert started.returncode != 0 and phrase in started.stderr
    assert not is_mounted(tmp_path / "m")


def test_a_small_memlock_limit_is_survived(start, tmp_path):
    limited = [
        "prlimit",
        "--memlock=1048576",
        *(["setpriv", "--bounding-set=-ipc_lock"] * (os.geteuid() == 0)),
    ]
    mount = start("--host-adapters", "1", prefix=limited)
    path = ck.write(tmp_path / "m.safetensors", {"w": ck.tensor("U8", 5 * ck.MIB)})
    assert mount.run(path).done().tensors() == ck.read(path)
    assert "unregistered" in mount.log.read_text()


def test_jobs_leave_no_descriptors_or_helpers(start, tmp_path):
    mount = start()
    path = ck.write(tmp_path / "m.safetensors", {"w": ck.tensor("U8", 100)})

    def cycle():
        for job in (
            mount.run(path).done(),
            mount.run("op=digest", path).done(),
            mount.run("/missing"),
        ):
            job.wait()
            job.path.rmdir()

    def held():
        return sum(1 + len(open_files(pid)) for pid in mount.processes())

    idle = held()
    for _ in range(20):
        cycle()
    assert until(lambda: held() <= idle)


@pytest.fixture
def shared():
    """A mount, and a folder, that other users can reach."""
    folder = Path(tempfile.mkdtemp(prefix="shardfs-test-"))
    folder.chmod(0o755)
    mount = Mount(folder, "--host-adapters", "1", "-o", "allow_other")
    yield mount, folder
    mount.stop()
    shutil.rmtree(folder)


@as_root
def test_files_are_opened_as_the_writer(shared):
    mount, folder = shared
    secret = ck.small(folder / "secret.safetensors")
    os.chown(secret, 1234, 4321)
    secret.chmod(0o640)

    def submit(name, *user):
        return run(*user, "sh", "-c", SUBMIT, "sh", mount / "jobs" / name, secret).stdout

    assert "Permission denied" in submit("stranger", *NOBODY)
    assert "Permission denied" in submit(
        "powerless-root", "setpriv", "--bounding-set=-all", "--inh-caps=-all"
    )
    assert submit("member", *NOBODY[:-1], "--groups=4321").startswith("done")
    assert submit("root").startswith("done")

    def can(*command):
        return run(*NOBODY, *command).returncode == 0

    assert can("cat", mount / "jobs/member/sums")
    assert not can("cat", mount / "jobs/root/sums") and not can("rmdir", mount / "jobs/root")
    assert not can("mkdir", mount / "routes/mine")
    assert not can("sh", "-c", f"echo offline > {mount / 'gpus/host0/ctl'}")
    (mount / "jobs/root").chmod(0o755)
    assert can("cat", mount / "jobs/root/sums")
    assert not can("sh", "-c", f"echo cancel > {mount / 'jobs/root/ctl'}")


@as_root
def test_paths_are_seen_through_the_writers_mounts(shared):
    if not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    mount, folder = shared
    inside, outside = (
        ck.small(folder / "box/m.safetensors"),
        ck.small(folder / "outside.safetensors"),
    )
    (folder / "box/escape.safetensors").symlink_to(outside)
    system = [
        word
        for path in ("/usr", "/bin", "/lib", "/lib64")
        for word in ("--ro-bind-try", path, path)
    ]
    box = [
        "bwrap",
        "--unshare-all",
        *system,
        "--bind",
        inside.parent,
        "/models",
        "--bind",
        mount.path,
        "/gpu",
    ]

    def submit(name, path):
        return run(
            *box, "--chdir", "/models", "sh", "-c", SUBMIT, "sh", f"/gpu/jobs/{name}", path
        ).stdout

    assert submit("relative", "m.safetensors").startswith("done")
    assert text(mount / "jobs/relative/sums")[:64] == ck.sum_line("b3sum", inside)[:64]
    for number, path in enumerate([outside, "escape.safetensors", f"../../..{outside}"]):
        assert "No such file" in submit(f"outside{number}", path)


def test_quickstart(tmp_path):
    if not (BUILD / "build.ninja").exists():
        pytest.skip("the build was made elsewhere")
    ran = run(ROOT / "scripts/quickstart", env={**os.environ, "TMPDIR": str(tmp_path)})
    assert ran.returncode == 0, ran.stderr
    assert "ADAPTER" in ran.stdout and "1 of 1 verified" in ran.stdout
    assert os.listdir(tmp_path) == []
