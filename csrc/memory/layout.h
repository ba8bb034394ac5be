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

  bool operator==(const Shape& other) const {
    return variant == other.variant && dimensions == other.dimensions;
  }
  bool covers(const Shape& other) const;
  // 0 for equal shapes, and infinite for those that cannot be compared.
  double distance(const Shape& other) const;
};

class Layout {
 public:
  static constexpr size_t kKept = SIZE_MAX;
  // arrange() takes time and memory for each pair of tensors that are alive together.
  static constexpr size_t kMostTensors = size_t{1} << 16, kMostPairs = size_t{1} << 22;

  struct Tensor {
    size_t size;
    size_t step;              // see Recorder
    size_t freed_at = kKept;  // how many tensors the run had allocated by then

    // Set by arrange(). Siblings have one size and are freed together, like a KV cache's parts.
    size_t offset = 0;
    uint32_t earlier_siblings = 0, later_siblings = 0;

    size_t end() const { return offset + size; }
    bool is_kept() const { return freed_at == kKept; }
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
  void count_siblings();

  bool arranged_ = false;
};

class Layouts {
 public:
  static constexpr size_t kMostLayouts = 64;

  // The smallest layout that covers the shape, arranged; null if there is none.
  std::shared_ptr<Layout> covering(const Shape& shape);

  // The layout of the most similar shape, arranged; null if none has this variant and rank.
  std::shared_ptr<Layout> nearest(const Shape& shape);

  // Takes the place of `outgrown` and of the layouts that it makes needless.
  void add(Layout record, const Layout* outgrown);

  size_t count() const { return layouts_.size(); }

 private:
  using List = std::vector<std::shared_ptr<Layout>>;

  List::iterator least_useful();

  List layouts_;  // the most recently used last
};

}  // namespace ortrocm::memory
