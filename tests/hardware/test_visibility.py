import ctypes
import functools
import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ortrocm
from ortrocm.hardware.visibility import Masks, apply_masks, mask_for_only
from tests.properties import seeded
from tests.simulator import clients
from tests.support import gpus, in_forked_child, on

TABLE = json.loads((Path(__file__).parents[1] / "data/visibility_cases.json").read_text())
TABLE["cases"] += [
    {"why": why, "env": env, "visible": visible}
    for why, env, visible in (
        ("spaces around quotes go with them", {"CUDA_VISIBLE_DEVICES": ' "0,1" '}, [0, 1]),
        ("spaces inside quotes stay", {"HIP_VISIBLE_DEVICES": '" 0,1"'}, []),
        ("a tab beside quotes stays", {"HIP_VISIBLE_DEVICES": '\t"0,1"'}, []),
        ("spaced bare quotes", {"HIP_VISIBLE_DEVICES": ' "" ', "CUDA_VISIBLE_DEVICES": "2"}, [2]),
    )
]
CASES = [(part["gpus"], case) for part in (TABLE, TABLE["extra_host"]) for case in part["cases"]]
UUIDS = TABLE["gpus"]


@pytest.mark.parametrize(("uuids", "case"), CASES, ids=[case["why"] for _, case in CASES])
def test_case(uuids, case):
    masks = Masks(*(case["env"].get(f"{name}_VISIBLE_DEVICES") for name in ("ROCR", "HIP", "CUDA")))
    found = apply_masks(uuids, masks)
    assert found.visible == case["visible"]
    assert case.get("init_fails", False) == any("stops ROCm" in r for r in found.hidden.values())
    before = apply_masks(uuids, masks, hip_reads_uuids=False)
    assert before.visible == case.get("visible_before_6_2", case["visible"])


def predicted_and_listed(env):
    """The PCI addresses that ortrocm gives before HIP has started, and then those of HIP."""
    os.environ.update(env)
    predicted = [device.pci_address for device in ortrocm.devices()]
    count, text, listed = ctypes.c_int(), ctypes.create_string_buffer(13), []
    clients.hip().hipGetDeviceCount(ctypes.byref(count))
    for ordinal in range(count.value):
        assert clients.hip().hipDeviceGetPCIBusId(text, len(text), ordinal) == 0
        listed.append(text.value.decode())
    return predicted, listed


@pytest.mark.parametrize(
    "table",
    [
        on("four_shuffled", TABLE, real_hip=True),
        on("four_with_odd_ids", TABLE["extra_host"], real_hip=True),
    ],
)
def test_the_real_hip_agrees_with_every_case_and_with_our_prediction(table, driver):
    assert [f"GPU-{gpu.uuid.decode()}" for gpu in driver.gpus[:4]] == table["gpus"]
    clients.hip()  # loaded once; it reads the variables at its first call, in each child
    found, expected = {}, {}
    for case in table["cases"]:
        found[case["why"]] = in_forked_child(functools.partial(predicted_and_listed, case["env"]))
        addresses = [gpus()[node].hip_address for node in case["visible"]]
        expected[case["why"]] = (addresses, addresses)
    assert found == expected


any_mask = st.none() | st.text('0123x,-+ "GPUa') | st.text()


@seeded
@given(any_mask, any_mask, any_mask)
def test_every_gpu_is_visible_once_or_hidden_with_a_reason(rocr, hip, cuda):
    found = apply_masks(UUIDS, Masks(rocr, hip, cuda))
    assert sorted([*found.visible, *found.hidden]) == [0, 1, 2, 3]
    assert all("_VISIBLE_DEVICES" in reason for reason in found.hidden.values())


@seeded
@given(st.permutations(range(4)), st.permutations(range(4)), st.integers(1, 4), st.booleans())
def test_hip_counts_among_what_rocr_left(outer, inner, count, by_uuid):
    rocr = ",".join(UUIDS[i] if by_uuid else str(i) for i in outer)
    hip = ",".join(map(str, inner[:count]))
    assert apply_masks(UUIDS, Masks(rocr, hip)).visible == [outer[i] for i in inner[:count]]


def test_narrowing_a_quoted_mask():
    assert [mask_for_only(index, Masks(cuda=' "3,1" ')) for index in (0, 1)] == ["3", "1"]
