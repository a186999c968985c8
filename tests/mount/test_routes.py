"""Named routes: calibrating, saving, importing, and going stale."""

import json
import os
import stat
import subprocess

import checkpoints as ck
import pytest
from checkpoints import MIB
from harness import text


def devices(route):
    return [
        (d["physical_identity"], d["workload_weight"]) for d in route.json("route.json")["devices"]
    ]


def test_calibration_stores_census_order_and_survives_a_mount(start):
    mount = start("--host-adapters", "3")
    assert devices(mount.route()) == [("host-00", 1), ("host-01", 1), ("host-02", 1)]
    assert mount.route("empty").state == "draft"
    assert len(devices(mount.route("all", ""))) == 3
    route = mount.route("r", "host2=5 host0=2")
    assert (route.state, devices(route)) == ("valid", [("host-00", 2), ("host-02", 5)])
    assert all(
        isinstance(t, int) and t > 0
        for t in route.json("route.json")["devices"][0]["timing"]["trials_ns"]
    )
    exported = text(route / "route.json")
    mount.route("gone", "").path.rmdir()
    mount.stop()
    assert stat.S_IMODE((mount.state_dir / "key").stat().st_mode) == 0o600

    mount = start("--host-adapters", "3")
    states = {name: mount.route(name).state for name in os.listdir(mount / "routes")}
    assert states == {"default": "valid", "empty": "draft", "all": "valid", "r": "valid"}
    assert text(route / "route.json") == exported
    with pytest.raises(PermissionError):
        mount.route().path.rmdir()


def test_a_saved_route_that_fails_is_stale_and_kept(start):
    mount = start("--host-adapters", "2")
    for name in ("edited", "torn", "fewer"):
        mount.route(name, "")
    mount.stop()
    saved = mount.state_dir / "routes"
    edited = (
        (saved / "edited.json").read_text().replace('"workload_weight": 1', '"workload_weight": 9')
    )
    (saved / "edited.json").write_text(edited)
    (saved / "torn.json").write_text(edited[:99])

    mount = start("--host-adapters", "1")
    phrases = {
        "edited": "authentication digest mismatch",
        "torn": "not valid JSON",
        "fewer": "requires 2 device",
    }
    for name, phrase in phrases.items():
        assert mount.route(name).state == "stale" and phrase in mount.route(name).error
        job = mount.job()
        with pytest.raises(OSError):
            job.write(f"route={name}", "/m", "run")
        assert job.state == "draft" and phrase in job.error and job.error.startswith("line 1:")
    assert (
        (saved / "edited.json").read_text()
        == (mount / "routes/edited/route.json").read_text()
        == edited
    )
    assert mount.route("edited", "").state == "valid"


@pytest.mark.parametrize("step", [1, 7, 1 << 20])
def test_import_takes_any_layout_in_any_pieces(host, step):
    source, target = host.route("source", "host1=4"), host.route(f"copy{step}")
    layout = json.dumps(source.json("route.json"), indent=3, sort_keys=True).replace("\n", "\r\n")
    data = b"\xef\xbb\xbf" + layout.encode() + b"\r\n"
    with open(target / "route.json", "wb", buffering=0) as file:
        for at in range(0, len(data), step):
            file.write(data[at : at + step])
    assert (target.state, target.error, devices(target)) == ("valid", "", [("host-01", 4)])


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda t: t.replace('"schema_version": 2', '"schema_version": 1'), "schema 1; expected 2"),
        (lambda t: t.replace("host-00", "host-01"), "authentication digest mismatch"),
        (lambda t: t[:200], "ends too early"),
        (lambda t: "calibrate\n", "not valid JSON"),
    ],
)
def test_a_refused_import_leaves_the_old_route(host, change, phrase):
    route = host.route("kept", "host0")
    before = text(route / "route.json")
    subprocess.run(
        ["tee", route / "route.json"], input=change(before), text=True, capture_output=True
    )
    assert phrase in route.error
    assert (route.state, text(route / "route.json")) == ("valid", before)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("cuda7", "requested CUDA device 7 is unavailable; discovered devices: ["),
        ("host0 host0", "duplicate physical adapter"),
        ("host0=0", "from 1 to 10^9"),
        ("host0=1000000001", "from 1 to 10^9"),
        ("host9", "no adapter host9"),
    ],
)
def test_a_refused_calibration_says_why(host, arguments, phrase):
    route = host.route("refused")
    with pytest.raises(OSError):
        route.ctl(f"calibrate {arguments}")
    assert phrase in route.error and route.state == "draft"


@pytest.mark.parametrize(("saved", "mounted"), [("8M", "1G"), ("1G", "8M")])
def test_the_lower_limit_holds(start, tmp_path, saved, mounted):
    mount = start("--host-adapters", "1", "--memory-limit", saved)
    mount.route("r", "host0")
    mount.stop()
    mount = start("--host-adapters", "1", "--memory-limit", mounted)
    path = ck.write(tmp_path / "m.safetensors", {"w": ck.tensor("U8", 9 * MIB)})
    assert "of its 8.0 MiB budget" in mount.run("route=r", path).failure()


def test_routes_share_one_ledger_and_one_ceiling(start, tmp_path):
    mount = start("--host-adapters", "2", "--memory-limit", "16M")
    path = ck.write(tmp_path / "m.safetensors", {"w": ck.tensor("U8", 10 * MIB)})
    for number in "01":
        mount.route(number, f"host{number}")
    mount.run("route=0", path).done()
    assert "on host0" in mount.run(path).failure()
    assert "on the mount" in mount.run("route=1", path).failure()
