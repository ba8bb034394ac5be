// What a session remembers of its runs: each tensor's size and lifetime, from which one block can
// be laid out for any later run whose inputs are no larger.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

namespace ortrocm::memory {

struct Shape {
  int64_t variant = 0;              // runs that differ in this allocate in different orders
  std::vector<int64_t> dimensions;  // of all inputs, in a row

  bool covers(const Shape& other) const;
};

class Layout {
 public:
  static constexpr size_t kKept = SIZE_MAX;

  struct Tensor {
    size_t size;
    size_t freed_at = kKept;  // how many tensors the run had allocated by then
    size_t offset = 0;
  };

  Shape shape;
  std::vector<Tensor> tensors;  // in the order of allocation
  size_t peak = 0;              // of the bytes allocated at once

  // Set by arrange().
  size_t size = 0;     // of the block for the tensors that the run frees
  size_t kept = 0;     // the bytes of the others, such as outputs that stay on the GPU
  size_t largest = 0;  // tensor in the block

  // Gives the tensors offsets, such that no two that are alive together overlap.
  void arrange();

 private:
  bool arranged_ = false;
};

class Layouts {
 public:
  static constexpr size_t kMostLayouts = 64, kMostTensors = size_t{1} << 16;

  // The smallest layout that covers the shape, arranged; null if there is none.
  std::shared_ptr<Layout> covering(const Shape& shape);

  // Takes the place of `outgrown` and of the layouts that it makes needless.
  void add(Layout record, const Layout* outgrown);

  size_t count() const { return layouts_.size(); }

 private:
  std::vector<std::shared_ptr<Layout>> layouts_;  // the most recently used last
};

}  // namespace ortrocm::memory
