"""What the simulator says when it cannot do as it is asked."""

import shlex
import sys

import pytest

from tests.simulator.requirements import unavailable
from tests.support import run

pytestmark = pytest.mark.skipif(bool(unavailable()), reason=unavailable() or "")
SIMULATOR = (sys.executable, "-m", "tests.simulator")


def test_forbidden_user_namespaces_are_named_with_the_fix():
    # Each user namespace has this setting of its own, so the machine's stays as it is.
    forbid = "echo 0 > /proc/sys/user/max_user_namespaces"
    command = f"{forbid} && {shlex.join(SIMULATOR)} radeon true"
    result = run("unshare", "-Ur", "sh", "-c", command)
    assert result.returncode == 77, result.stderr
    assert "user namespaces" in result.stderr
    assert "sudo sysctl -w user.max_user_namespaces=" in result.stderr


@pytest.mark.parametrize(
    ("flags", "said"),
    [(["--kfd=1.8"], "`kfd` needs `real_hip`"), (["--real-hip", "--kfd=8"], "such as 1.8")],
)
def test_a_kfd_version_that_cannot_be_had(flags, said):
    result = run(*SIMULATOR, *flags, "radeon", "true")
    assert result.returncode == 2
    assert said in result.stderr
