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
};

// It is made when the module loads, so that no fork can find it half made.
const Key key = [] {
  std::random_device entropy;
  std::uniform_int_distribution<uint64_t> any;
  Key made;
  for (uint64_t& word : made.words) word = any(entropy);
  made.point = any(entropy) % kPrime;
  return made;
}();

Wide nh(const uint64_t* block) {
  Wide sum = 0;
  for (size_t i = 0; i < kWords; i += 2)
    sum += Wide{block[i] + key.words[i]} * (block[i + 1] + key.words[i + 1]);
  return sum;
}

// Horner's rule, with the value as three coefficients that are each below the prime.
uint64_t absorb(uint64_t digest, Wide value) {
  for (int part = 0; part < 3; ++part, value >>= 48)
    digest = (Wide{digest} * key.point + (value & 0xffff'ffff'ffff)) % kPrime;
  return digest;
}

}  // namespace

std::optional<uint64_t> digest_of(int descriptor) {
  struct stat status;
  if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  std::vector<uint64_t> chunk(kChunk / 8);
  char* bytes = reinterpret_cast<char*>(chunk.data());
  uint64_t digest = 1, total = 0;
  for (size_t size = kChunk; size == kChunk; total += size) {
    for (size = 0; size < kChunk;) {
      ssize_t count = pread(descriptor, bytes + size, kChunk - size, total + size);
      if (count == 0) break;
      if (count < 0 && errno != EINTR) return std::nullopt;
      if (count > 0) size += count;
    }
    memset(bytes + size, 0, kChunk - size);
    for (size_t start = 0; start < size; start += kBlock)
      digest = absorb(digest, nh(&chunk[start / 8]));
  }
  return absorb(digest, total);
}

}  // namespace ortrocm::model
