// The packets of a copy engine's queue. They are those that ROCr 6.3 writes in amd_blit_sdma.cpp,
// with the layouts of its sdma_registers.h.
#include <cstdio>
#include <cstdlib>

#include "blits.h"
#include "buffers.h"
#include "events.h"
#include "queues.h"

namespace kfd {
namespace {

// The low half of a packet's first word: a sub-operation, then an operation.
enum Operation : uint16_t {
  kNop = 0x0000,
  kCopyLinear = 0x0001,
  kFence = 0x0005,
  kTrap = 0x0006,
  kPoll = 0x0008,
  kAtomicAdd = 0x000a,
  kFill = 0x000b,
  kTimestamp = 0x020d,
  kFlushCaches = 0x0111,
};

constexpr uint32_t kCountMask = (1 << 30) - 1;
constexpr uint32_t kPollsMemory = 1u << 31;  // otherwise a register, to flush the host data path

uint64_t two_words(const uint32_t* words) { return words[0] | uint64_t(words[1]) << 32; }

template <class T>
std::atomic<T>& target(const uint32_t* packet) {
  return *reinterpret_cast<std::atomic<T>*>(buffers().on_host(two_words(packet + 1)));
}

// Returns the packet's length in words, or 0 if it has to wait.
int carry_out(const uint32_t* packet) {
  switch (Operation(packet[0])) {
    case kNop:
      return 1 + (packet[0] >> 16 & 0x3fff);
    case kCopyLinear:  // bytes less one, parameters, source, destination
      copy(two_words(packet + 5), two_words(packet + 3), (packet[1] & kCountMask) + 1);
      return 7;
    case kFence:  // address, value
      target<uint32_t>(packet) = packet[3];
      return 4;
    case kTrap:  // event
      events().interrupt(packet[1] & 0xfffffff);
      return 2;
    case kPoll:  // address, value, mask, interval
      if (packet[0] & kPollsMemory && (target<uint32_t>(packet) & packet[4]) != packet[3]) return 0;
      return 6;
    case kAtomicAdd:  // address, operand, and three words that an addition does not use
      target<uint64_t>(packet) += two_words(packet + 3);
      return 8;
    case kFill:  // address, value, bytes less one word
      fill(two_words(packet + 1), (packet[4] & kCountMask & ~3) + 4, packet + 3, 4);
      return 5;
    case kTimestamp:  // address
      target<uint64_t>(packet) = nanoseconds();
      return 3;
    case kFlushCaches:
      return 5;
  }
  fprintf(stderr, "The simulated GPU does not know the SDMA packet %#x.\n", packet[0]);
  abort();
}

}  // namespace

bool step_sdma(Ring& ring) {
  int words = carry_out(reinterpret_cast<uint32_t*>(ring.start + *ring.read % ring.bytes));
  *ring.read += words * sizeof(uint32_t);
  return words > 0;
}

}  // namespace kfd
