// The packets of a compute queue, as hsa.h and hsa_ext_amd.h define them.
#include <hsa/amd_hsa_signal.h>
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

#include <algorithm>

#include "blits.h"
#include "events.h"
#include "queues.h"

namespace kfd {
namespace {

// Every kind starts with its header, and ends with its completion signal.
union Packet {
  uint16_t header;
  hsa_kernel_dispatch_packet_t dispatch;
  hsa_barrier_and_packet_t barrier;
  hsa_amd_barrier_value_packet_t value_barrier;
};

int64_t value_of(hsa_signal_t signal) {
  return signal.handle ? pointer<amd_signal_t>(signal.handle)->value : 0;
}

bool is_open(const hsa_barrier_and_packet_t& barrier) {
  return std::ranges::none_of(barrier.dep_signal, value_of);
}

bool is_open(const hsa_amd_barrier_value_packet_t& barrier) {
  if (!barrier.signal.handle) return true;
  int64_t value = value_of(barrier.signal) & barrier.mask;
  switch (barrier.cond) {
    case HSA_SIGNAL_CONDITION_EQ:
      return value == barrier.value;
    case HSA_SIGNAL_CONDITION_NE:
      return value != barrier.value;
    case HSA_SIGNAL_CONDITION_LT:
      return value < barrier.value;
    default:
      return value >= barrier.value;
  }
}

// False if the packet has to wait.
bool carry_out(Packet& packet) {
  switch (uint8_t(std::atomic_ref(packet.header).load() >> HSA_PACKET_HEADER_TYPE)) {
    case HSA_PACKET_TYPE_INVALID:  // its slot is taken, but it is still being written
      return false;
    case HSA_PACKET_TYPE_KERNEL_DISPATCH:
      run_if_blit(packet.dispatch);
      return true;
    case HSA_PACKET_TYPE_BARRIER_AND:
      return is_open(packet.barrier);
    case HSA_PACKET_TYPE_VENDOR_SPECIFIC:  // the other format holds PM4 commands that flush caches
      return packet.value_barrier.header.AmdFormat != HSA_AMD_PACKET_TYPE_BARRIER_VALUE ||
             is_open(packet.value_barrier);
    default:
      return true;
  }
}

void complete(amd_signal_t& signal, uint64_t start) {
  // The signal's owner may destroy it as soon as its value drops.
  bool has_event = signal.event_mailbox_ptr != 0;
  uint32_t event = signal.event_id;
  signal.start_ts = start;
  signal.end_ts = nanoseconds();
  __atomic_fetch_sub(&signal.value, 1, __ATOMIC_SEQ_CST);
  if (has_event) events().interrupt(event);
}

}  // namespace

bool step_aql(Ring& ring) {
  auto& packet = *reinterpret_cast<Packet*>(ring.start + *ring.read * sizeof(Packet) % ring.bytes);
  uint64_t start = nanoseconds();
  if (!carry_out(packet)) return false;
  auto* signal = pointer<amd_signal_t>(packet.dispatch.completion_signal.handle);
  packet.header = HSA_PACKET_TYPE_INVALID;
  ++*ring.read;
  if (signal) complete(*signal, start);
  return true;
}

}  // namespace kfd
