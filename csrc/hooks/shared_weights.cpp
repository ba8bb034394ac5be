#include "shared_weights.h"

#include <algorithm>
#include <atomic>
#include <unordered_map>

#include "../model/digest.h"
#include "../vendor_api.h"
#include "loaded_library.h"

namespace ortrocm::hooks {
namespace {

constexpr int kCopyToDevice = 1, kInvalidValue = 1;  // hipMemcpyKind and hipError_t

struct Weight {
  std::shared_ptr<SharedWeights> owner;
  std::multimap<Upload, void*>::iterator entry;
  uint64_t digest;
  size_t users = 1;
};

auto& all_weights = *new std::unordered_map<void*, Weight>;
std::atomic<int (*)(void*, const void*, size_t, int)> real_copy{nullptr};

int watched_copy(void* to, const void* from, size_t size, int kind) {
  if (UploadWatch* watch = UploadWatch::current)
    if (auto status = watch->before_copy(to, from, size, kind)) return *status;
  return real_copy.load()(to, from, size, kind);
}

}  // namespace

UploadWatch::UploadWatch(std::shared_ptr<SharedWeights> weights, Uploads expected)
    : weights_(std::move(weights)), expected_(std::move(expected)) {
  current = this;
}

void* UploadWatch::lend(memory::Lock&, size_t size) {
  if (next_ == expected_.size()) return nullptr;
  // After an allocation that was not expected, nothing says which of the rest is a weight.
  if (expected_[next_].first != size) return next_ = expected_.size(), nullptr;
  auto found = weights_->buffers.lower_bound(expected_[next_]);
  if (found == weights_->buffers.end() || found->first != expected_[next_]) return ++next_, nullptr;
  ++next_;
  ++all_weights.at(found->second).users;
  allocations_.push_back({static_cast<char*>(found->second), size, true});
  return found->second;
}

void UploadWatch::note_allocation(memory::Lock&, void* pointer, size_t size) {
  allocations_.push_back({static_cast<char*>(pointer), size, false});
}

void UploadWatch::note_free(memory::Lock&, void* pointer) {
  auto found = std::find_if(allocations_.rbegin(), allocations_.rend(),
                            [&](const Allocation& each) { return each.pointer == pointer; });
  if (found == allocations_.rend()) return;
  mispredicted_ |= found->is_lent && found->copies == 0;
  allocations_.erase(std::next(found).base());
}

// Returns the copy's status, if it is not to be made.
std::optional<int> UploadWatch::before_copy(void* to, const void* from, size_t size, int kind) {
  auto target = std::find_if(allocations_.rbegin(), allocations_.rend(), [&](const auto& each) {
    return each.pointer <= to && to < each.pointer + each.size;
  });
  if (target == allocations_.rend()) return std::nullopt;
  target->fingerprint = target->digest = 0;
  if (++target->copies == 1 && kind == kCopyToDevice && to == target->pointer &&
      size == target->size) {
    std::string_view bytes(static_cast<const char*>(from), size);
    target->fingerprint = model::fingerprint_of(bytes);
    target->digest = model::digest_of(bytes);
  }
  if (!target->is_lent) return std::nullopt;
  memory::Lock lock;
  bool matches = target->fingerprint && target->digest == all_weights.at(target->pointer).digest;
  mispredicted_ |= !matches;
  return matches ? hip_api::kSuccess : kInvalidValue;
}

bool UploadWatch::has_mispredicted() const {
  return mispredicted_ || std::any_of(allocations_.begin(), allocations_.end(),
                                      [](auto& each) { return each.is_lent && each.copies == 0; });
}

UploadWatch::Outcome UploadWatch::finish() {
  memory::Lock lock;
  Outcome outcome;
  auto& buffers = weights_->buffers;
  for (const Allocation& each : allocations_) {
    const Upload& upload = outcome.uploads.emplace_back(each.size, each.fingerprint);
    if (!each.is_lent && buffers.count(upload)) outcome.duplicated += each.size;
  }
  for (const Allocation& each : allocations_)
    if (!each.is_lent && each.fingerprint) {
      auto entry = buffers.emplace(Upload{each.size, each.fingerprint}, each.pointer);
      all_weights[each.pointer] = {weights_, entry, each.digest};
    }
  return outcome;
}

std::shared_ptr<void> load_sharing(const std::shared_ptr<SharedWeights>& weights, Uploads& uploads,
                                   const memory::Call& call,
                                   const std::function<std::shared_ptr<void>()>& load) {
  for (bool may_share = true, has_loaded_twice = false;;) {
    std::shared_ptr<void> program;  // It is freed after the watch has ended.
    UploadWatch watch(weights, may_share ? uploads : Uploads());
    program = load();
    if (watch.has_mispredicted() && !call.refusal) {
      may_share = false;
      continue;
    }
    if (!program || watch.has_mispredicted()) return nullptr;
    auto outcome = watch.finish();
    bool was_known = std::exchange(uploads, outcome.uploads) == outcome.uploads;
    // Once a load has shown what the program uploads, a second one can share that.
    if (may_share && !was_known && !std::exchange(has_loaded_twice, true) &&
        outcome.duplicated >= memory::kPage)
      continue;
    return program;
  }
}

bool release_weight(memory::Lock& lock, void* pointer) {
  if (UploadWatch* watch = UploadWatch::current) watch->note_free(lock, pointer);
  auto found = all_weights.find(pointer);
  if (found == all_weights.end()) return false;
  if (--found->second.users > 0) return true;
  found->second.owner->buffers.erase(found->second.entry);
  all_weights.erase(found);
  return false;
}

void hook_uploads(const std::string& path) {
  LoadedLibrary library = LoadedLibrary::at(path);
  void *target = library.target_of("hipMemcpy"), *hook = reinterpret_cast<void*>(watched_copy);
  if (!target || target == hook) return;
  real_copy = reinterpret_cast<decltype(&watched_copy)>(target);
  library.redirect("hipMemcpy", target, hook);
}

}  // namespace ortrocm::hooks
