// Accounts and calls.
#include "../hooks/current_call.h"
#include "../memory/gpu.h"
#include "../query/bookings.h"
#include "bindings.h"
#include "deferred_signals.h"
#include "hip_driver.h"
#include "migraphx.h"

namespace ortrocm {
namespace {

using memory::Account, memory::Budget, memory::Call, memory::Gpu, memory::kUnlimited, memory::less,
    memory::Lock, memory::Model, memory::Refusal;

// Raised in place of a call's result or error, when neither can be trusted.
PyObject* untrusted = nullptr;
// Raised in place of a call that would enter a provider from within itself, or run a stale model.
PyObject* reentered = nullptr;

[[noreturn]] void raise_untrusted(const Call& call, py::object cause) {
  Lock lock;
  std::optional<Refusal> refusal = call.failure ? call.failure : call.model->failure;
  lock.unlock();
  py::object error = py::handle(untrusted)();
  error.attr("refusal") = refusal;
  error.attr("started") = call.started;
  error.attr("refused") = call.failure.has_value();
  error.attr("__cause__") = cause;
  PyErr_SetObject(untrusted, error.ptr());
  throw py::error_already_set();
}

// Every failure of MIGraphX has the same text, and so can any error that quotes the caller's input.
void report_failed_step(Model& model, py::handle error) {
  Lock lock;
  auto step = std::exchange(model.failed_step, std::nullopt);
  std::string reason = std::exchange(model.failure_reason, {});
  lock.unlock();
  if (!step) return;
  error.attr("_failed_step") = static_cast<int>(*step);
  error.attr("_failure_reason") = py::bytes(reason);
}

// Calls the function with this thread's allocations charged to the model.
py::object perform(Call& call, py::handle function, const py::tuple& arguments, bool synchronises) {
  Gpu& gpu = call.model->gpu;
  auto& driver = static_cast<HipDriver&>(gpu.driver());
  // MIGraphX allocates on the thread's current GPU, and its provider does not set that.
  Hip::OnDevice device(driver.hip, driver.ordinal);
  if (hooks::current_call && is_advising_on(*call.model)) {
    PyErr_SetNone(reentered);
    throw py::error_already_set();
  }
  if (!gpu.begin(call, hooks::current_call)) raise_untrusted(call, py::none());
  if (call.kind == Call::kRun && call.model->stale) {
    gpu.end(call, true, true);
    PyErr_SetNone(reentered);
    throw py::error_already_set();
  }
  PyObject* returned;
  DeferredSignals signals;
  {
    hooks::Scoped deferring(DeferredSignals::current, &signals);
    hooks::Scoped scope(hooks::current_call, &call);
    returned = PyObject_Call(function.ptr(), arguments.ptr(), nullptr);
  }
  if (returned) {
    auto result = py::reinterpret_steal<py::object>(returned);
    bool trusted = gpu.end(call, false, synchronises || call.upload.second);
    signals.end();
    if (!trusted) raise_untrusted(call, py::none());
    return result;
  }
  py::error_already_set error;
  report_failed_step(*call.model, error.value());
  bool trusted = gpu.end(call, true, false);
  signals.end();
  if (trusted || !error.matches(PyExc_Exception)) throw error;
  driver.hip.clear_error();
  raise_untrusted(call, error.value());
}

// A property that is read under the lock.
template <class Self, class Read>
auto locked(Read read) {
  return [read](const Self& self) {
    Lock lock;
    return read(self);
  };
}

void bind_gpu(py::module_& module) {
  py::class_<Gpu, std::unique_ptr<Gpu, py::nodelete>>(module, "GpuMemory")
      .def(py::init([](const Hip& hip, int ordinal, std::optional<Gauge> gauge) {
        return new Gpu(std::make_unique<HipDriver>(hip, ordinal, std::move(gauge)));
      }))
      .def_property_readonly("held",
                             locked<Gpu>([](auto& gpu) { return gpu.supply.process.booked; }))
      .def("set_limit",
           [](Gpu& gpu, std::optional<uint64_t> limit) {
             Lock lock;
             Budget& process = gpu.supply.process;
             process.limit = limit.value_or(kUnlimited);
             gpu.supply.give_back(lock, less(process.booked, process.limit));
             while (process.booked > process.limit && gpu.supply.drop_spare(lock, nullptr))
               continue;
           })
      .def("drop_spare",
           [](Gpu& gpu) {
             Lock lock;
             return gpu.supply.drop_spare(lock, nullptr);
           })
      .def("set_reservation",
           [](Gpu& gpu, uint64_t bytes) {
             Lock lock;
             gpu.supply.reservation = bytes;
           })
      .def("set_evictor",
           [](Gpu& gpu, py::function evict) {
             static_cast<HipDriver&>(gpu.driver()).evictor = [evict](uint64_t bytes) {
               return evict(bytes).cast<bool>();
             };
           })
      .def("trim", &Gpu::trim, py::arg("account"), py::arg("rest") = false)
      .def("room", &Gpu::room, WithoutGil())
      .def("shared_room_at_most", &Gpu::shared_room_at_most, WithoutGil());
}

void bind_account(py::module_& module) {
  module.def("restart_peak", [] {
    Lock lock;
    return memory::restart_peak();
  });
  py::class_<Account, std::shared_ptr<Account>>(module, "Account")
      .def(py::init([](std::optional<uint64_t> limit, bool has_booking) {
        auto account = std::make_shared<Account>();
        account->budget.limit = limit.value_or(kUnlimited);
        account->has_booking = has_booking;
        return account;
      }))
      .def("leave_room",
           [](Account& account, uint64_t largest_headroom, double share, const Bookings& bookings) {
             account.sharing = {largest_headroom, share, [=] { return bookings.outstanding(); }};
           })
      .def_property_readonly("held", locked<Account>([](auto& a) { return a.held; }))
      .def_property_readonly("in_use", locked<Account>([](auto& a) { return a.held - a.idle; }))
      .def_property_readonly("has_answered",
                             locked<Account>([](auto& a) { return a.largest_run.has_value(); }))
      .def_property_readonly("peak", locked<Account>([](auto& a) { return a.peak; }));

  py::class_<Refusal> refusal(module, "Refusal");
  py::enum_<Refusal::Cause>(refusal, "Cause")
      .value("SESSION_LIMIT", Refusal::kSessionLimit)
      .value("PROCESS_LIMIT", Refusal::kProcessLimit)
      .value("GPU_FULL", Refusal::kGpuFull);
  refusal.def_readonly("cause", &Refusal::cause)
      .def_readonly("requested", &Refusal::requested)
      .def_readonly("held", &Refusal::held)
      .def_readonly("needed", &Refusal::needed);
}

void bind_model(py::module_& module) {
  using Shared = std::shared_ptr<Model>;
  py::class_<Model, Shared>(module, "ModelMemory")
      .def(
          py::init([](Gpu& gpu, std::shared_ptr<Account> account, bool pooled, bool one_at_a_time) {
            return Shared(new Model{gpu, std::move(account), pooled, one_at_a_time});
          }))
      .def_property_readonly("refusal", locked<Model>([](auto& model) { return model.failure; }))
      .def_property_readonly("has_run",
                             locked<Model>([](auto& model) { return model.most_streams > 0; }))
      .def_property_readonly("weights", locked<Model>([](auto& model) { return model.weights; }))
      .def_property_readonly("has_weights_on_host",
                             locked<Model>([](auto& model) { return model.has_weights_on_host; }))
      .def("limit_kept_programs",
           [](Model& model, double share_of_free, uint64_t host_bytes) {
             Lock lock;
             model.gpu.supply.spares.allowance = {share_of_free, host_bytes};
             model.gpu.supply.fit_spares(lock, *model.account);
           })
      .def("load",
           [](Shared model, py::handle function, uint64_t expected_weights, bool exclusive) {
             Call call(std::move(model), Call::kLoad);
             call.expected_weights = expected_weights;
             call.exclusive = exclusive;
             return perform(call, function, py::tuple(), true);
           })
      .def("run",
           [](Shared model, py::handle function, const py::tuple& arguments, int64_t variant,
              const py::list& shapes, bool exclusive, bool synchronises, bool evicts) {
             Call call(std::move(model), Call::kRun);
             call.evicts = evicts;
             call.exclusive = exclusive;
             call.record.shape.variant = variant;
             call.record.shape.dimensions.reserve(4 * shapes.size());
             for (py::handle shape : shapes)
               for (py::handle dimension : shape.cast<py::tuple>())
                 call.record.shape.dimensions.push_back(dimension.cast<int64_t>());
             return perform(call, function, arguments, synchronises);
           })
      .def("copy",
           [](Shared model, py::handle function, const py::tuple& arguments, bool exclusive) {
             Call call(std::move(model), Call::kCopy);
             call.exclusive = exclusive;
             perform(call, function, arguments, false);
             return std::pair(reinterpret_cast<uintptr_t>(call.upload.first), call.upload.second);
           });
}

}  // namespace

void bind_memory(py::module_& module) {
  untrusted = PyErr_NewException("ortrocm._native.Untrusted", nullptr, nullptr);
  module.attr("Untrusted") = py::handle(untrusted);
  reentered = PyErr_NewException("ortrocm._native.Reentered", nullptr, nullptr);
  module.attr("Reentered") = py::handle(reentered);
  bind_account(module);
  bind_gpu(module);
  bind_model(module);
}

}  // namespace ortrocm
