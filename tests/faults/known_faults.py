"""The tests that ortrocm fails today. Each must go on failing until its line is deleted here."""

import os
import re

import pytest

from tests.simulator.build import distribution

# Patterns for the start of a test's name, after "test_", by ONNX Runtime distribution.
ON_EVERY_GPU = r"""
    random_programs_behave_as_on_stock\[(neighbour|refusal|all)
    a_refusal_at_each_of_the_first_100_allocations
    a_shortage_on_the_host_is_stocks_error
    weights_that_fit_the_drivers_blocks_badly
    no_room_for_a_handle_is_an_error
    a_session_made_on_a_full_gpu
    default_sessions_together_leave_the_desktop
    a_limit_option_of_none
    the_programs_own_shrink_option.*gpu:0
    set_providers_with_an_unknown_name_raises
    set_providers_keeps_the_booking
    the_end_of_a_copy_keeps_the_booking\[closed
    an_input_that_stock_copies_at_once
    a_callback_may_wait_for_another
    a_backlog_on_one_gpu
    replies_come_in_the_order
    listing_libraries_in_python
    closing_while_threads_make_and_use_bindings
    the_first_session_after_the_main_thread
"""
ON_ROCM = r"""
    a_convolution_that_does_not_fit
    a_convolution_over_the_limit.*ConvTranspose
    runs_that_overlap_a_refusal
    a_failed_algorithm_search.*-Conv\]
    threads_whose_runs_fit_alone.*real-handles
    the_handles_of_four_threads
    a_library_that_is_first_loaded_in_a_run
    a_doubling_arena_that_fills_its_limit
    a_run_that_is_short_of_memory.*\[close
    a_caught_ctrl_c.*run_bound
    forking_with_a_live_binding
"""
ON_MIGRAPHX = r"""
    weights_over_the_limit_never_run_from_host_memory
    a_changed_file_never_changes_the_weights.*data
    a_relative_path_means_the_same.*external
    a_binding_whose_own_run_was_refused.*values
    global_thread_pools
    a_wheel_that_checks_options
    asking_for_the_cpu_through_the_options
    a_caught_ctrl_c
    closing_in_a_sigterm_handler
"""
KNOWN = {
    "rocm": ON_EVERY_GPU + ON_ROCM,
    "migraphx": ON_EVERY_GPU + ON_MIGRAPHX,
    "cpu": "asking_for_the_cpu_through_the_options",
}

# Only the outer process expects the failure: it hears of the one on the host as a pass or a fail.
known_fault = pytest.mark.xfail(
    "SIMULATED_HOST" not in os.environ, reason="a known fault", strict=True
)


def pytest_itemcollected(item):
    if any(re.match(f"test_{pattern}", item.name) for pattern in KNOWN[distribution()].split()):
        item.add_marker(known_fault)
