"""The onnx package is no dependency, though the tests have it."""

from tests.models import chain
from tests.support import builds, host, python


@builds("migraphx", "plugin")
@host("radeon")
def test_a_session_pads_and_checks_its_answers(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(chain())
    python(f"""if True:
        import sys
        sys.modules["onnx"] = None
        import numpy as np, ortrocm
        from tests.simulator.driver import Driver

        session = ortrocm.InferenceSession({str(path)!r}, pad=True)
        random = np.random.default_rng(0)
        for count, error in ((4, 50), (4, 0), (3, 0)):  # Only the check can mend the first.
            Driver.attach().wrong_answers = error
            x = random.standard_normal((count, 8), np.float32)
            np.testing.assert_array_equal(session.run(None, dict(x=x))[0], x)
        stats = session.compile_stats()
        assert (stats.compiles, stats.padded_runs) == (1, 1), (stats, str(session.plan))
    """)
