"""What the simulator says when it cannot do as it is asked."""

import re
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
    [
        (["--kfd=1.8"], "`kfd` needs `real_hip`"),
        (["--real-hip", "--kfd=8"], "such as 1.8"),
        (["--rocm7", "--kfd=1.8"], "brings its own HIP"),
        (["--targets=cpu"], "needs --rocm7"),
    ],
)
def test_flags_that_do_not_go_together(flags, said):
    result = run(*SIMULATOR, *flags, "radeon", "true")
    assert result.returncode == 2
    assert said in result.stderr


def test_rocm7_says_why_it_cannot_be_had(tmp_path):
    (tmp_path / "apt.conf").write_text(f'Dir::Etc "{tmp_path}";')  # an apt with no sources
    variables = ("env", f"ROCM_PARTS={tmp_path}", f"APT_CONFIG={tmp_path / 'apt.conf'}")
    result = run(*variables, *SIMULATOR, "--rocm7", "--targets=gpu", "radeon", "true")
    assert result.returncode == 77, result.stderr
    assert re.search("cannot be had here.*(no source for Debian|a Debian container)", result.stderr)
