#include "rocm_smi.h"

#include <pthread.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "../vendor_api.h"
#include "shared_library.h"
#include "worker.h"

namespace ortrocm {
namespace {

constexpr std::chrono::milliseconds kPatience{1500};
constexpr uint64_t kPartitionBits = 0xFFFF0000;
constexpr uint64_t kRoomForLocks = 1 << 20;

// Started once and never shut down: shutting down leaks descriptors, prints on stdout and crashes
// queries on other threads. Only the worker calls it.
class RocmSmi {
 public:
  explicit RocmSmi(const SharedLibrary& library)
      : init_(library.required<rsmi_api::Init>("rsmi_init")),
        count_(library.required<rsmi_api::NumMonitorDevices>("rsmi_num_monitor_devices")),
        pci_id_(library.required<rsmi_api::DevPciIdGet>("rsmi_dev_pci_id_get")),
        total_(library.required<rsmi_api::DevMemoryGet>("rsmi_dev_memory_total_get")),
        usage_(library.required<rsmi_api::DevMemoryGet>("rsmi_dev_memory_usage_get")),
        status_string_(library.required<rsmi_api::StatusString>("rsmi_status_string")),
        // This function and the thread-only flag both came with 6.1.2.
        has_private_locks_(library.optional<void()>("rsmi_dev_guid_get")) {}

  Memory memory(uint64_t pci_id, int pool) {
    if (!started_) start();
    uint32_t index = index_of(pci_id);
    uint64_t& known_total = totals_[{index, pool}];
    uint64_t total = known_total, used = 0;  // some releases look at these after a failed read
    if (!total) check(total_(index, pool, &total), "rsmi_dev_memory_total_get");
    check(usage_(index, pool, &used), "rsmi_dev_memory_usage_get");
    Memory memory = Memory::from_used(used, total);
    known_total = total;  // only once it has proved possible
    return memory;
  }

 private:
  void start() {
    if (!has_private_locks_) require_room_for_locks();
    check(init_(has_private_locks_ ? rsmi_api::kThreadOnlyMutex : 0), "rsmi_init");
    started_ = true;
    uint32_t count = 0;
    check(count_(&count), "rsmi_num_monitor_devices");
    for (uint32_t index = 0; index < count; ++index) {
      uint64_t id = 0;
      bool known = pci_id_(index, &id) == rsmi_api::kSuccess;
      pci_ids_.push_back(known ? id & ~kPartitionBits : UINT64_MAX);
    }
  }

  // rocm_smi maps its locks in /dev/shm, and dies of SIGBUS if that is full.
  static void require_room_for_locks() {
    struct statvfs shm;
    if (access("/dev/shm", W_OK) != 0 || statvfs("/dev/shm", &shm) != 0 ||
        (shm.f_blocks && shm.f_bavail * shm.f_frsize < kRoomForLocks))
      throw Failure("/dev/shm, where it keeps its locks, is full, read-only or absent");
  }

  uint32_t index_of(uint64_t pci_id) const {
    auto matches = std::count(pci_ids_.begin(), pci_ids_.end(), pci_id);
    if (matches != 1)
      throw Failure(std::to_string(matches) + " of its " + std::to_string(pci_ids_.size()) +
                    " devices have this GPU's PCI address");
    return std::find(pci_ids_.begin(), pci_ids_.end(), pci_id) - pci_ids_.begin();
  }

  void check(int status, const char* call) const {
    if (status == rsmi_api::kSuccess) return;
    const char* text = "";
    status_string_(status, &text);
    throw Failure(std::string(call) + " failed with status " + std::to_string(status) + " (" +
                  text + ")");
  }

  rsmi_api::Init* init_;
  rsmi_api::NumMonitorDevices* count_;
  rsmi_api::DevPciIdGet* pci_id_;
  rsmi_api::DevMemoryGet* total_;
  rsmi_api::DevMemoryGet* usage_;
  rsmi_api::StatusString* status_string_;
  bool has_private_locks_;
  bool started_ = false;
  std::vector<uint64_t> pci_ids_;
  std::map<std::pair<uint32_t, int>, uint64_t> totals_;
};

std::mutex mutex;
RocmSmi* smi = nullptr;
Worker* worker = nullptr;
bool forked_mid_call = false;

// A child has no worker thread, and any lock that the worker held stays held in it for ever.
void after_fork_in_child() {
  if (worker && worker->busy()) forked_mid_call = true;
  worker = nullptr;
  mutex.unlock();
}

[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, after_fork_in_child);

Worker& ready_worker(const std::vector<std::string>& libraries) {
  std::lock_guard lock(mutex);
  if (forked_mid_call) throw Failure("this process was forked while rocm_smi was in use");
  if (!smi) smi = new RocmSmi(SharedLibrary(libraries));
  if (!worker) worker = new Worker;
  return *worker;
}

}  // namespace

Memory rocm_smi_memory(const SmiQuery& query) {
  int pool = query.gtt ? rsmi_api::kGtt : rsmi_api::kVram;
  std::packaged_task<Memory()> task([id = query.pci_id, pool] { return smi->memory(id, pool); });
  return ready_worker(query.libraries).ask(std::move(task), kPatience);
}

}  // namespace ortrocm
