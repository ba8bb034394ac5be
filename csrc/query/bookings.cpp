#include "bookings.h"

#include <dirent.h>
#include <endian.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <string_view>

namespace ortrocm {
namespace {

constexpr std::string_view kHeader = "ortrocm-claim 1\n", kSuffix = ".claim";

using Process = std::pair<uint64_t, uint64_t>;  // pid namespace, pid

struct Claim {
  Process process;
  uint64_t booked, held;
  bool for_process;
};

uint64_t unspent(uint64_t booked, uint64_t held) { return booked - std::min(booked, held); }

// JSON escapes the quotes inside a string, so a quoted name and a colon can only be a key.
std::string_view value_of(std::string_view json, std::string_view quoted_key) {
  size_t key = json.find(quoted_key);
  if (key == json.npos) return {};
  return json.substr(std::min(json.find_first_not_of(' ', key + quoted_key.size()), json.size()));
}

uint64_t number_of(std::string_view json, std::string_view quoted_key) {
  std::string_view text = value_of(json, quoted_key);
  uint64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

std::optional<Claim> read_live_claim(int folder, const char* name) {
  int file = openat(folder, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
  if (file < 0) return std::nullopt;
  char buffer[4096];
  bool live = flock(file, LOCK_SH | LOCK_NB) != 0;
  std::string_view text(buffer, live ? std::max<ssize_t>(read(file, buffer, sizeof buffer), 0) : 0);
  close(file);
  uint64_t held;
  if (text.size() < kHeader.size() + sizeof held || text.substr(0, kHeader.size()) != kHeader)
    return std::nullopt;
  memcpy(&held, buffer + kHeader.size(), sizeof held);
  text.remove_prefix(kHeader.size() + sizeof held);
  return Claim{{number_of(text, "\"pid_namespace\":"), number_of(text, "\"pid\":")},
               number_of(text, "\"booked\":"),
               le64toh(held),
               value_of(text, "\"for_process\":").substr(0, 4) == "true"};
}

}  // namespace

uint64_t Bookings::outstanding() const {
  struct Totals {
    uint64_t process_booking = 0, booked = 0, held = 0, unspent = 0;
  };
  std::map<Process, Totals> processes;
  std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder.c_str()), closedir);
  while (dirent* entry = listing ? readdir(listing.get()) : nullptr) {
    std::string_view name = entry->d_name;
    if (name.rfind(gpu + '-', 0) != 0 || name.rfind(kSuffix) != name.size() - kSuffix.size())
      continue;
    auto claim = read_live_claim(dirfd(listing.get()), entry->d_name);
    if (!claim) continue;
    Totals& totals = processes[claim->process];
    if (!claim->for_process) {
      totals.booked += claim->booked;
      totals.held += claim->held;
      totals.unspent += unspent(claim->booked, claim->held);
    } else if (claim->process != Process{pid_namespace, pid}) {
      totals.process_booking = std::max(totals.process_booking, claim->booked);
    }
  }
  uint64_t sum = 0;
  for (const auto& [process, totals] : processes)
    sum += totals.process_booking
               ? unspent(std::max(totals.process_booking, totals.booked), totals.held)
               : totals.unspent;
  return sum;
}

}  // namespace ortrocm
