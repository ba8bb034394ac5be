// Who holds which device memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

namespace ortrocm::guard {

constexpr uint64_t kUnlimited = UINT64_MAX;

// A cap on bytes. Memory is booked before HIP is asked, so that threads cannot overshoot together.
struct Budget {
  std::atomic<uint64_t> limit{kUnlimited};
  std::atomic<uint64_t> booked{0};

  uint64_t room() const {
    uint64_t cap = limit, taken = booked;
    return cap > taken ? cap - taken : 0;
  }
};

// Where other processes read what an account holds.
struct Notice {
  int file = -1;
  int64_t offset = 0;
  bool at_once = false;  // after every allocation, and not only when `publish` is called
};

// One session's memory. Only the functions below change the figures.
struct Account {
  Account(uint64_t limit, std::shared_ptr<Budget> shared) : shared(std::move(shared)) {
    own.limit = limit;
  }

  uint64_t room() const { return std::min(own.room(), shared->room()); }

  Budget own;
  const std::shared_ptr<Budget> shared;
  std::atomic<uint64_t> held{0}, peak{0};
  // The size of the latest allocation that did not succeed.
  std::atomic<uint64_t> refused{0};
  // A caller was refused, or asked what is free, and has allocated nothing since. That is the only
  // trace that MIGraphX and MIOpen leave when they find too little memory.
  std::atomic<bool> starved{false};
  Notice notice;
  std::atomic<uint64_t> published{0};
};

struct Allocation {
  std::shared_ptr<Account> account;
  uint64_t size;
};

bool book(Account& account, uint64_t size);
void cancel(Account& account, uint64_t size);

// A booking has become memory.
void record(void* pointer, Allocation allocation);

// Takes a pointer off the books; its booking stands until it is cancelled.
std::optional<Allocation> strike(void* pointer);

void set_notice(Account& account, Notice notice);
void publish(Account& account);

}  // namespace ortrocm::guard
