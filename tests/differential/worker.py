"""The process that runs a search. `search.py` starts it, since a fault may hang or end it."""

import faulthandler
import logging
import sys
import time
import warnings

import hypothesis
import onnxruntime
from hypothesis import HealthCheck, Phase
from hypothesis.errors import FlakyStrategyDefinition
from hypothesis.stateful import run_state_machine_as_test

from tests.differential.comparison import Comparison
from tests.differential.hangs import SHOW_THREADS
from tests.differential.machine import Programs
from tests.differential.models import Input
from tests.differential.room import Footprint
from tests.differential.scripts import SCRIPTS
from tests.differential.search import NEW_EXAMPLE, Search
from tests.differential.stock import stock_program
from tests.simulator.driver import Driver

STEPS = 30


class Difference(BaseException):
    """Hypothesis lets this through. It would replay an Exception, which timing may not repeat."""


class TimeIsUp(BaseException):
    """It ends a search between two programs. Hypothesis lets this through as well."""


class ProgramsUntilFailure(Programs):
    def teardown(self):
        if isinstance(error := sys.exc_info()[1], Exception):
            raise Difference from error
        try:
            super().teardown()
        except Exception as error:
            raise Difference from error


def warm_up(comparison):
    """HIP takes memory of its own at first use, and cannot start on a GPU that is full."""
    comparison.add_session("first", Footprint("matmul", handles=0))
    comparison.both("run", "first", Input(1, 1))
    comparison.finish()


def explore(search, journal, stock, folder):
    driver = Driver.attach()
    warm_up(Comparison(driver, stock, folder, lambda step: None))

    @hypothesis.seed(search.seed)
    def new_example():
        if time.monotonic() > search.deadline:
            raise TimeIsUp
        journal(NEW_EXAMPLE)
        machine = Programs if search.shrink else ProgramsUntilFailure
        return machine(Comparison(driver, stock, folder, journal), search.hazards)

    if search.scripts:
        for name in search.scripts:
            program = new_example()
            SCRIPTS[name](program)
            program.teardown()
        return

    settings = hypothesis.settings(
        max_examples=search.examples,
        stateful_step_count=STEPS,
        phases=[Phase.generate, Phase.shrink] if search.shrink else [Phase.generate],
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,  # the journal tells the steps
    )
    try:
        run_state_machine_as_test(new_example, settings=settings)
    except (TimeIsUp, FlakyStrategyDefinition) as error:
        # As the exception passes, Hypothesis may complain that this program drew nothing.
        if not any(isinstance(each, TimeIsUp) for each in (error, error.__context__)):
            raise


def main(search, journal_path, folder):
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "Models are being loaded over and over")
    warnings.filterwarnings("ignore", "unload_after has no effect")
    logging.getLogger("ortrocm").addHandler(logging.NullHandler())
    faulthandler.register(SHOW_THREADS)
    onnxruntime.set_default_logger_severity(4)
    with (
        open(journal_path, "a", buffering=1) as file,
        stock_program(folder) as stock,
    ):
        explore(search, lambda step: print(step, file=file), stock, folder)


if __name__ == "__main__":
    main(Search.from_json(sys.argv[1]), *sys.argv[2:])
