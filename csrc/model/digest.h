// Tells whether two contents are the same, several times faster than SHA-256 would.
//
// It is the NH hash of each block, and a polynomial over those, as in VHASH (Krovetz, "Message
// authentication on 64-bit architectures"). With a random key, two contents of n blocks collide
// with a chance of about n / 2^59. The key is this process's own, so never store a digest.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace ortrocm::model {

uint64_t digest_of(std::string_view bytes);

// Of a plain file, whose position is left alone. Nothing on an error.
std::optional<uint64_t> digest_of_file(int descriptor);

// The same under a fixed key. It may be stored, but proves nothing, since that key is no secret.
uint64_t fingerprint_of(std::string_view bytes);

}  // namespace ortrocm::model
