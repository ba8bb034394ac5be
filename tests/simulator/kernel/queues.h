// Queues: rings of packets that ROCr writes in user space. One thread plays every GPU, and works
// through them. A doorbell is plain memory here and wakes nobody, so that thread polls.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "kfd.h"

namespace kfd {

struct Ring {
  char* start;
  uint64_t bytes;
  // Both only ever grow. An AQL queue counts packets, and an SDMA queue bytes.
  std::atomic<uint64_t>* read;
  std::atomic<uint64_t>* write;
};

// These carry out the ring's next packet and move past it. False if it has to wait.
bool step_aql(Ring& ring);
bool step_sdma(Ring& ring);

class Queues {
 public:
  Queues();

  int create(kfd_ioctl_create_queue_args& args);
  int destroy(kfd_ioctl_destroy_queue_args& args);

 private:
  struct Queue {
    Ring ring;
    bool (*step)(Ring&);
  };

  [[noreturn]] void poll();
  bool drain();

  std::mutex mutex_;
  uint32_t next_id_ = 0;
  std::map<uint32_t, Queue> queues_;
};

Queues& queues();

}  // namespace kfd
