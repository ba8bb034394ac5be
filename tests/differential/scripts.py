"""Short fixed programs, each for a fault that random ones reach only now and then.

They take the steps of `machine.Programs`, and are judged as the random programs are. Each session
is named by the order of its creation: s0, s1 and so on.
"""

import functools

from tests.differential.models import Input
from tests.simulator.hosts import MIB

SMALL, OTHER_SHAPE = Input(1, 1), Input(2, 1)


def start(program, kind, handle=0):
    program.start(kind, limit=None, late_streams=False, handle=handle)
    program.run("s0", [SMALL])


def crowd_out(program):
    """Runs a second model that has no room beside the first, and then the first again."""
    program.fill_gpu(program.compare.held * 3 // 2 // MIB)
    program.create("matmul", limit=None)
    if "s1" in program.open:  # It has no room if the first model has to stay.
        program.run("s1", [SMALL])
    program.run_again("s0", with_room=True)


def files_changed_then_crowded_out(program, kind, changes):
    start(program, kind, handle=32)
    program.change_files("s0", changes, of_weights=True)
    crowd_out(program)
    program.unload("s0")
    program.run("s0", [OTHER_SHAPE])


def weights_overwritten_then_keys_in_another_order(program):
    start(program, "two_inputs")
    program.run("s0", [OTHER_SHAPE])  # The two inputs now differ in shape.
    program.change_files("s0", ["overwrite"], of_weights=True)
    program.run("s0", [OTHER_SHAPE._replace(variant=1)])


def random_model_crowded_out(program, kind):
    start(program, kind, handle=32)
    crowd_out(program)


def random_model_after_a_bad_request(program, mistake):
    start(program, "seeded")
    program.run_wrongly("s0", SMALL, mistake)
    program.run("s0", [SMALL, OTHER_SHAPE])


def new_shape_with_a_lock_held(program, taker):
    start(program, "matmul")
    program.run_with_a_lock_held("s0", OTHER_SHAPE, taker)


def one_model_on_a_nearly_full_gpu(program):
    program.start("matmul", limit=None, late_streams=False, handle=256)
    program.run_with_little_room("s0", SMALL, spare=0)


def two_models_on_a_nearly_full_gpu(program):
    start(program, "matmul", handle=256)
    program.create("matmul", limit=None)
    program.run_with_little_room("s1", SMALL, spare=0, for_all=True)


def second_process_after_many_shapes(program):
    program.start("matmul", limit=None, late_streams=False, handle=64, capacity=1024)
    program.run_shapes_in_turn("s0", count=8)
    program.start_second_process()


def _files(kind, *changes):
    return functools.partial(files_changed_then_crowded_out, kind=kind, changes=changes)


SCRIPTS = {
    "file-overwritten-and-deleted": _files("file", "overwrite", "delete"),
    "weights-overwritten-and-deleted": _files("external", "overwrite", "delete"),
    "weights-overwritten": _files("external", "overwrite"),
    "weights-replaced": _files("external", "replace"),
    "weights-deleted": _files("external", "delete"),
    "file-touched": _files("file", "touch"),
    "keys-in-another-order": weights_overwritten_then_keys_in_another_order,
    "seeded-crowded-out": functools.partial(random_model_crowded_out, kind="seeded"),
    "unseeded-crowded-out": functools.partial(random_model_crowded_out, kind="unseeded"),
    "seeded-failed-run": functools.partial(random_model_after_a_bad_request, mistake="width"),
    "seeded-key-like-an-error": functools.partial(
        random_model_after_a_bad_request, mistake="key like an error"
    ),
    "finalizer-takes-lock": functools.partial(new_shape_with_a_lock_held, taker="finalizer"),
    "log-handler-takes-lock": functools.partial(new_shape_with_a_lock_held, taker="log handler"),
    "one-model-just-fits": one_model_on_a_nearly_full_gpu,
    "two-models-just-fit": two_models_on_a_nearly_full_gpu,
    "second-process": second_process_after_many_shapes,
}
