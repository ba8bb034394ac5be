"""The cache on disk: where it is, who may use it, and what goes wrong with it."""

import functools
import json
import os
import shutil
import signal
import stat
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest

from ortrocm import settings
from ortrocm.compiling import cache_folder, cache_lock, compile_cache, compiler
from ortrocm.compiling.cache_folder import digest_of_file
from ortrocm.model.source import ModelSource
from tests.models import rows
from tests.simulator.hosts import MIB
from tests.support import MIGRAPHX, builds, host, on

from .support import (
    COMPILED,
    LOADED,
    cache_root,
    check,
    cost,
    finish,
    on_migraphx,
    session,
    slow_compiles,
    start,
    stored,
    times,
    wait_for,
    warnings_in,
    worker,
)


def twice(*arguments, **keywords):
    return [start(*arguments, **keywords) for _ in range(2)]


@on_migraphx
@host("radeon")
def test_of_six_workers_one_compiles(tmp_path, driver):
    program = f"""
import logging
from ortrocm.compiling import compiler
compiler.LONG_COMPILE = 0
logging.basicConfig(filename="{tmp_path}/log")
start(times(2), 2)
"""
    (log := tmp_path / "log").touch()
    with slow_compiles(tmp_path):
        workers = [worker(program) for _ in range(6)]
        wait_for(lambda: log.read_text().count(" is compiling") == 6)
    finish(*workers)
    assert (driver.compiles, driver.loads) == (1, 5)
    assert log.read_text().count("Another process is compiling") == 5
    assert len(stored()) == 1


@on_migraphx
@host("radeon")
def test_a_writer_that_is_killed_or_stopped_costs_a_compile(tmp_path, driver, caplog, monkeypatch):
    monkeypatch.setattr(compiler, "LONG_COMPILE", 0)
    with slow_compiles(tmp_path) as gate:
        writer = worker("start(times(2), 2)")
        wait_for(lambda: driver.compiles == 1)

        def kill():
            wait_for(lambda: "Another process" in caplog.text)
            writer.kill(), writer.wait(), gate.unlink()

        threading.Thread(target=kill).start()
        assert twice(times(2), 2) == [COMPILED, LOADED]

    monkeypatch.setattr(cache_lock, "PATIENCE", 0.2)
    with slow_compiles(tmp_path):
        writer = worker("start(times(3), 3)")
        wait_for(lambda: driver.compiles == 3)
        (lock,) = (path for path in stored() if path.suffix == ".lock")
        first_sign = lock.stat().st_mtime_ns
        wait_for(lambda: lock.stat().st_mtime_ns != first_sign)
        writer.send_signal(signal.SIGSTOP)
        os.waitpid(writer.pid, os.WUNTRACED)
    try:
        assert twice(times(3), 3) == [COMPILED, LOADED]
    finally:
        writer.send_signal(signal.SIGCONT)
    finish(writer)

    # A limit on the size of files kills this one in the midst of its writing.
    halfway = """
import resource, signal
running = session(times(4, width=512))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
running.run(None, rows(1, 512))
"""
    assert worker(halfway).wait() == -signal.SIGXFSZ
    assert sorted(path.suffix for path in stored()) == ["", "", ".lock", ".part"]
    assert twice(times(4, width=512), 4, rows(1, 512)) == [COMPILED, LOADED]
    assert [path.suffix for path in stored()] == ["", "", ""]


@on_migraphx
@host("radeon")
def test_a_damaged_entry_costs_a_compile(caplog):
    start(times(3), 3)
    (other,) = stored()
    start(times(2), 2)
    (entry,) = set(stored()) - {other}
    program, record = entry / "program.mxr", entry / "entry.json"

    def cut_before_it_was_summed():
        program.write_bytes(program.read_bytes()[:-100])
        with program.open("rb") as file:
            fields = json.loads(record.read_text()) | {"sha256": digest_of_file(file)}
        record.write_text(json.dumps(fields))

    two, four = b"\0\0\0\x40", b"\0\0\x80\x40"
    for damage in (
        lambda: program.write_bytes(program.read_bytes().replace(two, four)),
        lambda: program.write_bytes(b""),
        program.unlink,
        record.unlink,
        lambda: record.write_text("[]"),
        lambda: record.write_bytes(b"\xff{"),
        lambda: shutil.copytree(other, entry, dirs_exist_ok=True),
        lambda: (shutil.rmtree(entry), entry.touch()),
        cut_before_it_was_summed,
    ):
        damage()
        assert twice(times(2), 2) == [COMPILED, LOADED]
    *damaged, unloadable = warnings_in(caplog)
    assert all("is damaged" in message for message in damaged or [""])
    assert unloadable.startswith("MIGraphX cannot load")


@on_migraphx
@host("radeon", shm="size=2m")
def test_a_full_disk_or_an_unusable_folder_costs_a_compile(tmp_path, caplog, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "closed").mkdir(0o500)
    large, feed = times(2, width=1024), rows(1, 1024)
    for folder, reason in (
        ("/dev/shm/cache", "No space left on device"),
        (tmp_path / "file" / "cache", "Not a directory"),
        (tmp_path / "closed", "Permission denied"),
    ):
        monkeypatch.setenv("ORTROCM_CACHE_DIR", str(folder))
        assert twice(large, 2, feed) == [COMPILED, COMPILED]
        (message,) = warnings_in(caplog)
        assert f"{folder} cannot be used" in message
        assert reason in message
    assert stored(Path("/dev/shm/cache")) == []

    monkeypatch.setenv("ORTROCM_CACHE_DIR", str(image := tmp_path / "image"))
    start(times(2), 2)
    for path in (*image.rglob("*"), image):
        path.chmod(0o500)
    assert [start(times(factor), factor) for factor in (2, 3, 3)] == [LOADED, COMPILED, COMPILED]


@on_migraphx
@host("radeon")
def test_the_folder_is_private_unless_the_user_names_it(tmp_path, caplog, monkeypatch):
    os.umask(0)
    start(times(2), 2)
    root = cache_root()
    assert {stat.S_IMODE(p.stat().st_mode) for p in (root, *root.rglob("*"))} == {0o700, 0o600}
    for folder, mode in ((root, 0o770), (root / "migraphx-v1", 0o707)):
        folder.chmod(mode)
        assert twice(times(2), 2) == [COMPILED, COMPILED]
        (message,) = warnings_in(caplog)
        assert f"other users can write to {folder}" in message
        with monkeypatch.context() as patch:
            patch.setenv("ORTROCM_CACHE_DIR", str(root))
            assert start(times(2), 2) == LOADED
        folder.chmod(0o700)
    with session(times(2)) as running, monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: root.stat().st_uid + 1)
        assert cost(lambda: check(running, 2, rows())) == COMPILED
    assert "belongs to uid" in warnings_in(caplog)[0]

    (tmp_path / "for all").mkdir(0o755)
    for name, modes in (("new", {0o700, 0o600}), ("for all", {0o755, 0o644})):
        monkeypatch.setenv("ORTROCM_CACHE_DIR", str(tmp_path / name))
        start(times(2), 2)
        assert {stat.S_IMODE(p.stat().st_mode) for p in (tmp_path / name).rglob("*")} == modes


@on_migraphx
@host("radeon")
def test_variables_move_the_cache_turn_it_off_and_bound_it(tmp_path, caplog, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for word in ("off", "0", "None", '"false"'):
        monkeypatch.setenv("ORTROCM_CACHE_DIR", word)
        assert twice(times(2), 2) == [COMPILED, COMPILED]
    assert not cache_root().exists()
    assert not os.listdir()

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")  # which the specification says to ignore
    for value, folder in (("", ".cache/ortrocm"), ("'~/my caché'", "my caché"), ("here", "here")):
        monkeypatch.setenv("ORTROCM_CACHE_DIR", value)
        assert twice(times(2), 2) == [COMPILED, LOADED]
        assert len(stored(tmp_path / folder)) == 1

    def run(factor, width=512):  # of 1 MiB
        return start(times(factor, width=width), factor, rows(1, width))

    monkeypatch.setenv("ORTROCM_CACHE_DIR", "bounded")
    monkeypatch.setenv("ORTROCM_CACHE_LIMIT", "3.5 MiB")
    for factor in (2, 3, 4, 2, 5):
        run(factor)
        for entry in stored(tmp_path / "bounded"):  # file times are too coarse for this pace
            os.utime(entry, (0, entry.stat().st_mtime - 1))
    assert sum(path.stat().st_size for path in tmp_path.glob("bounded/*/*/*")) <= 3.5 * MIB
    assert not warnings_in(caplog)
    assert run(6, width=1024) == COMPILED
    assert "takes 4 MiB, and the cache's limit is 3.5 MiB" in warnings_in(caplog)[0]
    assert [run(factor) for factor in (2, 4, 5, 3)] == [LOADED, LOADED, LOADED, COMPILED]

    monkeypatch.setenv("ORTROCM_CACHE_LIMIT", "lots")
    with pytest.raises(ValueError, match="ORTROCM_CACHE_LIMIT='lots' is not a memory size"):
        session(times(2))


@pytest.mark.parametrize(
    ("option", "variable"),
    [
        pytest.param(
            "migraphx_model_cache_dir", "ORT_MIGRAPHX_MODEL_CACHE_PATH", marks=builds("migraphx")
        ),
        pytest.param("cache_dir", "ORT_MIGRAPHX_CACHE_DIR", marks=builds("plugin")),
    ],
)
@host("radeon")
def test_the_providers_own_cache_is_honoured_and_made_safe(option, variable, tmp_path, monkeypatch):
    path, mine, others = tmp_path / "model.onnx", tmp_path / "mine", tmp_path / "others"
    mine.mkdir(), others.mkdir()
    options = {option: str(mine)}
    path.write_bytes(times(2))
    start(times(9), 9)  # which registers the plugin

    def stock():
        if option != "cache_dir":
            return onnxruntime.InferenceSession(path, providers=[(MIGRAPHX, options)])
        attached = onnxruntime.SessionOptions()
        gpus = [device for device in onnxruntime.get_ep_devices() if device.ep_name == MIGRAPHX]
        attached.add_provider_for_devices(gpus, options)
        return onnxruntime.InferenceSession(path, attached)

    check(stock(), 2, rows())
    (stocks_file,) = mine.iterdir()
    path.write_bytes(times(3))
    check(stock(), 2, rows())  # the old model's answer

    assert twice(path, 3, options=options) == [COMPILED, LOADED]
    path.write_bytes(times(4))
    assert start(path, 4, options=options) == COMPILED
    assert start(path, 4, rows(2), options) == COMPILED
    assert set(mine.iterdir()) == {stocks_file, mine / "migraphx-v1"}
    assert (len(stored(mine)), len(stored())) == (3, 1)

    monkeypatch.setenv(variable, str(others))
    assert twice(path, 4, options=options) == [COMPILED, LOADED]
    assert len(stored(others)) == len(list(others.iterdir())) == 1
    with monkeypatch.context() as patch:
        patch.setenv("ORT_MIGRAPHX_FORCE_RECOMPILE", "1")
        assert start(path, 4) == COMPILED
    monkeypatch.setenv("ORT_MIGRAPHX_DISABLE_COMPILED_MODEL_CACHING", "1")
    assert twice(times(5), 5) == [COMPILED, COMPILED]


@on_migraphx
@host("radeon")
def test_the_files_of_an_ep_context_model_pass(tmp_path):
    """AMD's plugin writes and reads those by the calls that its cache uses, in the same folder."""

    def allowed(source, options):
        calls = []
        given = {"cache_dir": str(tmp_path)}
        cache = compile_cache.for_session(
            (), given, ModelSource(source, options), SimpleNamespace(guarded=True)
        )
        programs = cache.serve(object())
        for call in ("load", "save"):
            getattr(programs, call)(SimpleNamespace(allow=functools.partial(calls.append, call)))
        return calls

    plain, writing = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    writing.add_session_config_entry("ep.context_enable", "1")
    assert allowed(times(2), plain) == []
    assert allowed(times(2), writing) == ["save"]
    assert allowed(times(2, "EPContext"), plain) == ["load"]


@pytest.mark.parametrize("where", ["here", on("radeon", "on a host")])
def test_no_test_has_the_users_own_folder(where):
    folder = Path(settings.cache_settings({}).folder)
    assert folder.relative_to(tempfile.gettempdir()).parts[0].startswith(("programs-", "host-"))


def test_the_manual_gives_the_format():
    manual = Path(__file__).parents[2] / "docs" / "migraphx.md"
    assert f"migraphx-v{cache_folder.FORMAT}/" in manual.read_text()


@on_migraphx
@host("radeon")
def test_what_migraphx_cannot_load_is_said_so_and_not_stored_again(driver, caplog):
    assert start(times(2), 2) == COMPILED
    driver.load_error = 1
    assert start(times(2), 2)[0] == 1  # this one file may have been saved badly
    (entry,) = stored()
    written = (entry / "program.mxr").stat().st_mtime_ns

    assert [start(times(2), 2)[0] for _ in range(2)] == [1, 1]
    assert (stored(), (entry / "program.mxr").stat().st_mtime_ns) == ([entry], written)
    first, second, *_ = warnings_in(caplog)
    assert first.endswith("It is compiled and stored once more.")
    assert "not cached, because MIGraphX cannot load what it has saved" in second
    assert "damaged" not in first + second

    driver.load_error = 0  # the cause may pass, and the entry is then as good as before
    assert start(times(2), 2) == LOADED
