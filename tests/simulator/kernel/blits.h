// Blits: the copies and fills behind hipMemcpy and hipMemset, and the only work that the simulated
// GPU does. Every other kernel completes without touching memory.
#pragma once

#include <hsa/hsa.h>

#include <cstdint>

namespace kfd {

// `to` and `from` are GPU addresses.
void copy(uint64_t to, uint64_t from, uint64_t bytes);
void fill(uint64_t to, uint64_t bytes, const void* pattern, uint64_t pattern_bytes);

void run_if_blit(const hsa_kernel_dispatch_packet_t& dispatch);

}  // namespace kfd
