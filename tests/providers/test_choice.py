"""What a request means on each kind of build, those that cannot be installed here included."""

import pytest

from ortrocm.providers.choice import choose
from tests.support import CPU, CUDA, MIGRAPHX, ROCM

TENSORRT = "TensorrtExecutionProvider"
NVIDIA_BUILD = [TENSORRT, CUDA, CPU]


@pytest.mark.parametrize(
    ("requested", "build", "expected", "managed"),
    [
        ([], [MIGRAPHX, ROCM, CPU], [ROCM], [ROCM]),
        ([], [MIGRAPHX, CPU], [MIGRAPHX], [MIGRAPHX]),
        ([], NVIDIA_BUILD, [CUDA], []),
        ([TENSORRT, CUDA, CPU], [ROCM, CPU], [ROCM, CPU], [ROCM]),
        ([CUDA, ROCM, CPU], [MIGRAPHX, CPU], [MIGRAPHX, CPU], [MIGRAPHX]),
        ([MIGRAPHX, ROCM], [MIGRAPHX, ROCM, CPU], [MIGRAPHX, ROCM], [MIGRAPHX, ROCM]),
        ([ROCM, CPU], NVIDIA_BUILD, [CUDA, CPU], []),
        ([CPU, CUDA], [ROCM, CPU], [CPU], []),
    ],
)
def test_choice(requested, build, expected, managed):
    choice = choose({name: {} for name in requested}, build)
    assert (list(choice.providers), [provider.name for provider in choice.amd], choice.lacking) == (
        expected,
        managed,
        None,
    )


def test_a_provider_that_is_not_amds_passes_untouched(caplog):
    request = {TENSORRT: {"trt_fp16_enable": "1"}, CUDA: {"gpu_mem_limit": "80", "new": "x"}}
    assert choose(request, NVIDIA_BUILD).providers == request
    assert not caplog.records


def test_a_plugin_passes_untouched():
    choice = choose({MIGRAPHX: {"anything": "1"}}, [CPU], plugins=[MIGRAPHX])
    assert (choice.providers, choice.amd) == ({MIGRAPHX: {"anything": "1"}}, ())


def test_options_written_for_a_provider_beat_translated_ones():
    request = {CUDA: {"device_id": "1", "enable_cuda_graph": "1"}, ROCM: {"device_id": "2"}}
    expected = {ROCM: {"device_id": "2", "enable_hip_graph": "1"}}
    assert choose(request, [ROCM, CPU]).providers == expected


def test_a_misspelt_provider_is_reported_with_those_there_are():
    lacking = choose({"ROCMExectionProvider": {}, CPU: {}}, [ROCM, CPU]).lacking
    assert f"no ROCMExectionProvider (did you mean {ROCM}?), only {ROCM}" in lacking
