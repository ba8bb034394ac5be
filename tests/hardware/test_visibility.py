import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ortrocm.hardware.visibility import Masks, apply_masks
from tests.properties import seeded

TABLE = json.loads((Path(__file__).parents[1] / "data/visibility_cases.json").read_text())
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
