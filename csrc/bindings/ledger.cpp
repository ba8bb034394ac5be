// This process's files in the ledger.
#include <cerrno>
#include <system_error>

#include "../memory/account.h"
#include "../memory/lock.h"
#include "../sharing/ledger_file.h"
#include "bindings.h"

namespace ortrocm {
namespace {

using SharedFile = std::shared_ptr<LedgerFile>;

// Does the work under the lock. A system's error becomes OSError.
template <class Work>
auto on_ledger(Work work) {
  try {
    memory::Lock lock;
    return work();
  } catch (const std::system_error& error) {
    errno = error.code().value();
  }
  PyErr_SetFromErrno(PyExc_OSError);
  throw py::error_already_set();
}

template <void (LedgerFile::*method)()>
void on_file(LedgerFile& file) {
  on_ledger([&] { (file.*method)(); });
}

// What the account holds goes into the claim's sum, and into its own place in the listing.
void publish(memory::Account& account, SharedFile claim, uint64_t sum_at, SharedFile listing,
             uint64_t own_at) {
  memory::Lock lock;
  account.publish = [=](uint64_t before, uint64_t now) {
    claim->add(sum_at, now - before);
    if (listing) listing->write_number(own_at, now);
  };
  account.publish(0, account.held);
}

void withdraw(memory::Account& account) {
  memory::Lock lock;
  if (account.publish) account.publish(account.held, 0);
  account.publish = nullptr;
}

}  // namespace

void bind_ledger(py::module_& module) {
  py::class_<LedgerFile, SharedFile>(module, "LedgerFile")
      .def(py::init([](std::string folder, bool is_private, std::string stem, std::string suffix,
                       std::string_view content) {
        return on_ledger(
            [&] { return LedgerFile::create({folder, is_private, stem, suffix}, content); });
      }))
      .def("write",
           [](LedgerFile& file, uint64_t offset, std::string_view bytes) {
             return on_ledger([&] { return file.write(offset, bytes); });
           })
      .def("watch", on_file<&LedgerFile::watch>)
      .def("release", on_file<&LedgerFile::release>)
      .def("keep_across_exec", on_file<&LedgerFile::keep_across_exec>);
  module.def("put_back_ledger_files", [] { on_ledger(LedgerFile::put_back_all); });
  module.def("release_ledger_files", [] { on_ledger(LedgerFile::release_all); });
  module.def("publish", publish);
  module.def("withdraw", withdraw);
}

}  // namespace ortrocm
