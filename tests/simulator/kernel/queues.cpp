#include "queues.h"

#include <thread>

#include "buffers.h"

namespace kfd {

using namespace std::chrono_literals;

Queues::Queues() { std::thread(&Queues::poll, this).detach(); }

int Queues::create(kfd_ioctl_create_queue_args& args) {
  constexpr uint64_t kDoorbells = 1024, kDoorbellBytes = 8;
  Ring ring = {.start = pointer<char>(args.ring_base_address),
               .bytes = args.ring_size,
               .read = pointer<std::atomic<uint64_t>>(args.read_pointer_address),
               .write = pointer<std::atomic<uint64_t>>(args.write_pointer_address)};
  std::lock_guard lock(mutex_);
  args.queue_id = next_id_++;
  args.doorbell_offset = kDoorbellOffset + args.queue_id % kDoorbells * kDoorbellBytes;
  bool compute = args.queue_type == KFD_IOC_QUEUE_TYPE_COMPUTE_AQL;
  queues_[args.queue_id] = {ring, compute ? step_aql : step_sdma};
  return 0;
}

int Queues::destroy(kfd_ioctl_destroy_queue_args& args) {
  std::lock_guard lock(mutex_);
  return queues_.erase(args.queue_id) ? 0 : EINVAL;
}

// Work comes in bursts, so it looks often for a while after each packet, and then seldom.
void Queues::poll() {
  auto last_work = std::chrono::steady_clock::now();
  while (true) {
    if (drain()) last_work = std::chrono::steady_clock::now();
    std::this_thread::sleep_for(std::chrono::steady_clock::now() - last_work < 20ms ? 20us : 1ms);
  }
}

// Takes every queue as far as it can go. True if any moved.
bool Queues::drain() {
  std::lock_guard lock(mutex_);
  bool moved = false;
  for (auto& [id, queue] : queues_)
    while (*queue.ring.read < *queue.ring.write && queue.step(queue.ring)) moved = true;
  return moved;
}

Queues& queues() {
  static auto* instance = new Queues;
  return *instance;
}

}  // namespace kfd
