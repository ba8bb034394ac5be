"""The steps of a program, written once for ortrocm and for stock. It never imports ortrocm."""

import concurrent.futures
import queue
import zlib
from dataclasses import dataclass, field

import numpy as np
import onnxruntime

from tests.differential import models
from tests.differential.files import ModelFiles
from tests.differential.locks import lock_wanted_by
from tests.support import AMD, CPU

# Each turns a good feed into the output names and the feed of a bad request.
MISTAKES = {
    "type": lambda feed: (None, {**feed, "x": feed["x"].astype(np.float64)}),
    "no array": lambda feed: (None, {**feed, "x": object()}),
    "rank": lambda feed: (None, {**feed, "x": feed["x"][None]}),
    "width": lambda feed: (None, {**feed, "x": feed["x"][..., 1:].copy()}),
    "no input": lambda feed: (None, {}),
    "extra input": lambda feed: (None, {**feed, "z": feed["x"]}),
    "output name": lambda feed: (["z"], feed),
    # ONNX Runtime quotes an unknown name in its error, which then reads like a library's failure.
    "key like an error": lambda feed: (None, {**feed, "Failed to call function": feed["x"]}),
    "output like an error": lambda feed: (["MIOPEN failure 2: out of memory"], feed),
}


@dataclass(frozen=True)
class Answer:
    shape: tuple[int, ...]
    dtype: str
    checksum: int
    drawn: tuple[float, ...]  # the output of a random operator

    @classmethod
    def of(cls, array, drawn=()):
        checksum = zlib.crc32(np.ascontiguousarray(array))
        return cls(array.shape, array.dtype.name, checksum, tuple(map(float, drawn)))


@dataclass(frozen=True)
class Error:
    """Errors are equal if they are of one kind. One given to a callback has only its text."""

    kind: str
    text: str = field(compare=False)
    classes: tuple[str, ...] = field(default=(), compare=False, repr=False)  # its own and its bases


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        classes = tuple(each.__name__ for each in type(error).__mro__)
        return Error(classes[0], str(error), classes)


class Program:
    """Sessions, their bindings and the outputs that are kept, each under its name."""

    def __init__(self, session_class, folder):
        self._session_class, self._folder = session_class, folder
        self.sessions, self._kinds, self._bindings, self._values = {}, {}, {}, {}
        self._files = {}
        onnxruntime.set_seed(1)  # An operator with no seed of its own starts from this one.

    def create(self, name, kind, keywords):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 2  # stock's run_async needs a thread besides the caller's
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if kind in models.FILE_KINDS:
            self._files[name] = ModelFiles(self._folder, name, kind)
        source = self._files[name].model if kind in models.FILE_KINDS else models.serialized(kind)
        self.sessions[name] = self._session_class(source, options, [AMD, CPU], **keywords)
        self._kinds[name] = kind
        return self.describe(name)

    def describe(self, name):
        session = self.sessions[name]
        arguments = [*session.get_inputs(), *session.get_outputs()]
        return session.get_providers(), [(a.name, a.type, a.shape) for a in arguments]

    def run(self, name, x):
        return Answer.of(*self.sessions[name].run(None, self._feed(name, x)))

    def with_a_lock_held(self, taker, step, *arguments):
        with lock_wanted_by(taker):
            return getattr(self, step)(*arguments)

    def run_wrongly(self, name, x, mistake):
        return Answer.of(*self.sessions[name].run(*MISTAKES[mistake](self._feed(name, x))))

    def run_with_ort_values(self, name, x):
        wrap = onnxruntime.OrtValue.ortvalue_from_numpy
        values = {key: wrap(array) for key, array in self._feed(name, x).items()}
        outputs = self.sessions[name].run_with_ort_values(None, values)
        return Answer.of(*(output.numpy() for output in outputs))

    def run_async(self, name, inputs):
        replies = queue.SimpleQueue()

        def reply(outputs, index, problem):
            replies.put((index, Error("callback", problem) if problem else Answer.of(*outputs)))

        feeds = [self._feed(name, x) for x in inputs]  # alive until all have replied
        for index, feed in enumerate(feeds):
            self.sessions[name].run_async(None, feed, reply, index)
        outcomes = dict(replies.get() for _ in feeds)
        return [outcomes[index] for index in range(len(feeds))]

    def run_in_threads(self, jobs, chore=None):
        """Each job is a session's name and an input. `chore` is a step for one more thread."""
        with concurrent.futures.ThreadPoolExecutor(len(jobs) + 1) as threads:
            futures = [threads.submit(outcome, self.run, *job) for job in jobs]
            if chore:
                futures.append(threads.submit(outcome, getattr(self, chore[0]), *chore[1:]))
        return [future.result() for future in futures]

    def bind(self, name, x, output_device):
        if name not in self._bindings:
            self._bindings[name] = self.sessions[name].io_binding()
        for key, array in self._feed(name, x).items():
            self._bindings[name].bind_cpu_input(key, array)
        self._bindings[name].bind_output("y", output_device)

    def run_bound(self, name):
        self.sessions[name].run_with_iobinding(self._bindings[name])
        return Answer.of(*self._bindings[name].copy_outputs_to_cpu())

    def keep_output(self, name):
        """The value refers to its binding's outputs, so that binding is not used again."""
        (self._values[name],) = self._bindings.pop(name).get_outputs()

    def read_kept(self, name):
        return Answer.of(self._values[name].numpy())

    def set_providers(self, name, providers):
        self.sessions[name].set_providers(providers)
        return self.describe(name)

    def change_file(self, name, how, of_weights):
        return self._files[name].change(how, of_weights)

    def trim(self, name):
        self.sessions[name].trim()

    def unload(self, name):
        self.sessions[name].unload()

    def close(self, name):
        self.sessions[name].close()

    def drop_binding(self, name):
        self._bindings.pop(name, None)

    def drop_value(self, name):
        del self._values[name]

    def drop_session(self, name):
        del self.sessions[name]

    def drop_all(self):
        for objects in (self._values, self._bindings, self.sessions):
            objects.clear()

    def _feed(self, name, x):
        return x.feed(self._kinds[name])
