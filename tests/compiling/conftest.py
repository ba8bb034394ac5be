import os

import pytest


@pytest.fixture(autouse=True)
def quiet_provider_with_free_handles(request):
    if "SIMULATED_HOST" in os.environ:
        import onnxruntime

        onnxruntime.set_default_logger_severity(3)
        request.getfixturevalue("driver").handle_workspace = 0
