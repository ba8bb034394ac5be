#include "digest.h"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <random>
#include <vector>

namespace ortrocm::model {
namespace {

using Wide = unsigned __int128;

constexpr size_t kWords = 512, kBlock = 8 * kWords, kChunk = 64 * kBlock;
constexpr uint64_t kPrime = (uint64_t{1} << 61) - 1;

struct Key {
  std::array<uint64_t, kWords> words;
  uint64_t point;

  template <class Generator>
  explicit Key(Generator generator) {
    auto next = [&] {
      uint64_t high = generator();
      return high << 32 | generator();
    };
    for (uint64_t& word : words) word = next();
    point = next() % kPrime;
  }
};

// They are made when the module loads, so that no fork can find one half made.
const Key secret_key{std::random_device()}, fixed_key{std::mt19937()};

class Hash {
 public:
  explicit Hash(const Key& key) : key_(key) {}

  // Only the last part may have a size that is not a multiple of the block's.
  Hash& add(std::string_view part) {
    size_ += part.size();
    for (; part.size() >= kBlock; part.remove_prefix(kBlock)) absorb(nh(part.data()));
    if (!part.empty()) {
      char last[kBlock] = {};
      part.copy(last, kBlock);
      absorb(nh(last));
    }
    return *this;
  }

  uint64_t finish() { return absorb(size_), value_; }

 private:
  Wide nh(const char* block) const {
    Wide sum = 0;
    for (size_t i = 0; i < kWords; i += 2) {
      uint64_t pair[2];
      memcpy(pair, block + 8 * i, sizeof pair);
      sum += Wide{pair[0] + key_.words[i]} * (pair[1] + key_.words[i + 1]);
    }
    return sum;
  }

  // Horner's rule, with the number as three coefficients that are each below the prime.
  void absorb(Wide number) {
    for (int part = 0; part < 3; ++part, number >>= 48)
      value_ = (Wide{value_} * key_.point + (number & 0xffff'ffff'ffff)) % kPrime;
  }

  const Key& key_;
  uint64_t value_ = 1, size_ = 0;
};

}  // namespace

uint64_t digest_of(std::string_view bytes) { return Hash(secret_key).add(bytes).finish(); }

uint64_t fingerprint_of(std::string_view bytes) { return Hash(fixed_key).add(bytes).finish(); }

std::optional<uint64_t> digest_of_file(int descriptor) {
  struct stat status;
  if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  std::vector<char> chunk(kChunk);
  Hash hash(secret_key);
  for (size_t size = kChunk, start = 0; size == kChunk; start += size) {
    for (size = 0; size < kChunk;) {
      ssize_t count = pread(descriptor, &chunk[size], kChunk - size, start + size);
      if (count == 0) break;
      if (count < 0 && errno != EINTR) return std::nullopt;
      if (count > 0) size += count;
    }
    hash.add({chunk.data(), size});
  }
  return hash.finish();
}

}  // namespace ortrocm::model
