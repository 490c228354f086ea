import os
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest

import hotroute
from hotroute import ep
from hotroute.runtime.native.library import PROVIDER

ROOT = Path(__file__).parents[2]

LIFE = """
import signal
import time
import numpy as np
import onnxruntime
from hotroute import ep
from hotroute.cpu.engine import CpuEngine
from tests.ep.sessions import FAILURE, assert_matches, dense, session, what_ran

x = np.ones((3, 32), np.float32)
for last in (False, True):
    onnxruntime.register_execution_provider_library("hotroute", ep.get_library_path())
    ours = session(dense(), "cpu")
    assert_matches(ours, dense(), x=x)
    assert what_ran(ours) == (1, [])
    if not last:
        del ours
        onnxruntime.unregister_execution_provider_library("hotroute")
        assert ep.get_ep_name() not in [device.ep_name for device in onnxruntime.get_ep_devices()]

signal.signal(signal.SIGINT, signal.default_int_handler)
run, CpuEngine._execute = CpuEngine._execute, lambda *_: signal.raise_signal(signal.SIGINT)
try:
    try:
        ours.run(None, {"x": x})
    except FAILURE:
        time.sleep(0)  # Python raises a pending interrupt at its next call.
except KeyboardInterrupt:
    CpuEngine._execute = run
    assert_matches(ours, dense(), x=x)
    print("interrupted")
onnxruntime.kept_until_exit = ours
"""


def test_the_device_is_listed_once():
    (device,) = (device for device in onnxruntime.get_ep_devices() if device.ep_name == ep.get_ep_name())
    assert (device.ep_vendor, device.ep_metadata["version"]) == ("Hotroute", hotroute.__version__)


def test_registering_again_an_interrupt_and_exit_with_a_live_session():
    environment = os.environ | {"PYTHONPATH": f"{ROOT / 'src'}:{ROOT}"}
    result = subprocess.run([sys.executable, "-c", LIFE], capture_output=True, text=True, env=environment)
    assert (result.returncode, result.stdout) == (0, "interrupted\n"), result.stderr[-2000:]


def test_with_no_compiler_the_path_explains(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "absent")
    monkeypatch.setattr(ep, "LIBRARY", tmp_path / "library.so")
    with pytest.raises(OSError, match="no C compiler called absent"):
        PROVIDER.compile(hotroute.__version__, ep.LIBRARY)
    with pytest.raises(hotroute.Error, match=r"python -m hotroute\.ep"):
        ep.get_library_path()
