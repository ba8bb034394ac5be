// How one build of the stand-in plugin differs from another. Each links one definition of this.
#pragma once

#include <cstddef>

struct Variant {
  // As in AMD's fork of the built-in provider, which has all three: it finds programs by too little
  // of their shapes, preloads its cache folder, and takes user_compute_stream.
  bool like_the_fork;
  bool (*waits_for_kernels)();
  // Null unless each piece keeps a scratch buffer from HIP's stream-ordered pool, as in the fork.
  int (*take_scratch)(void** pointer, size_t size, void* stream);
  int (*free_scratch)(void* pointer, void* stream);
};

extern const Variant kVariant;
