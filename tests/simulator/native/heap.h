// How one process's allocations on one GPU are cut from the kernel driver's memory. These are the
// rules of ROCr's fragment allocator (simple_heap.h and amd_memory_region.cpp, ROCm 6.2):
//
// - A request is rounded up to 4 KiB, and the driver is asked for multiples of 2 MiB.
// - Up to 2 MiB, it takes the start of the smallest hole that fits, in any block.
// - Anything larger has a block to itself, which goes back to the driver when it is freed.
// - An emptied 2 MiB block is cached, and serves later requests below 2 MiB. The cache may hold one
//   block, or twice as many as are shared. It is dropped when the driver refuses a request.
#pragma once

#include <sys/mman.h>

#include <deque>
#include <map>

#include "memory.h"

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kBlock = 2 * kMiB;

// Every call needs the HostLock.
class Heap {
 public:
  Heap(Process& process, int node) : process_(process), node_(node) {}

  // Null if the GPU has no room.
  char* allocate(size_t request) {
    if (request > size_t(gpu().total)) return nullptr;
    int64_t size = round_up(request, 4096);
    auto hole = holes_.lower_bound(size);
    if (hole == holes_.end()) return allocate_in_new_block(size);
    char* start = hole->second;
    holes_.erase(hole);
    return take(start, size);
  }

  bool owns(char* pointer) const {
    auto piece = pieces_.find(pointer);
    return piece != pieces_.end() && !piece->second.free;
  }

  void release(char* pointer) {
    auto piece = pieces_.find(pointer);
    if (int64_t size = piece->second.size; size > kBlock) {
      pieces_.erase(piece);
      return give_back(pointer, size);
    }
    piece = merge_with_holes(piece);
    if (piece->second.size < kBlock) return add_hole(piece->first, piece->second);
    cache_.push_back(piece->first);
    pieces_.erase(piece);
    --shared_blocks_;
    add_cached(process_, node_, kBlock);
    shrink_cache(std::max<size_t>(1, 2 * shared_blocks_));
  }

  int64_t cached() const { return cache_.size() * kBlock; }

  void shrink_cache(size_t blocks) {
    for (; cache_.size() > blocks; cache_.pop_front()) {
      add_cached(process_, node_, -kBlock);
      give_back(cache_.front(), kBlock);
    }
  }

 private:
  using Holes = std::multimap<int64_t, char*>;  // by size, and the oldest first among equals
  struct Piece {
    char* block;
    int64_t size;
    bool free = false;
    Holes::iterator hole = {};
  };
  using Pieces = std::map<char*, Piece>;

  static int64_t round_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }
  Gpu& gpu() const { return driver().gpus[node_]; }

  char* allocate_in_new_block(int64_t size) {
    int64_t block_size = round_up(size, kBlock);
    char* block = size < kBlock && !cache_.empty() ? from_cache() : from_driver(block_size);
    if (!block) return nullptr;
    note_allocated_peak(gpu());
    pieces_[block] = {block, block_size};
    if (size > kBlock) return block;
    ++shared_blocks_;
    return take(block, size);
  }

  char* from_cache() {
    char* block = cache_.back();
    cache_.pop_back();
    add_cached(process_, node_, -kBlock);
    return block;
  }

  char* from_driver(int64_t size) {
    if (size > available(gpu())) release_dead_processes();
    if (size > available(gpu())) shrink_cache(0);
    if (size > available(gpu())) return nullptr;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* block = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (block == MAP_FAILED) return nullptr;
    add_usage(process_, node_, size);
    return static_cast<char*>(block);
  }

  void give_back(char* block, int64_t size) {
    munmap(block, size);
    add_usage(process_, node_, -size);
  }

  // Uses the first `size` bytes of a piece, and leaves the rest as a hole.
  char* take(char* start, int64_t size) {
    Piece& piece = pieces_.at(start);
    if (piece.size > size) add_hole(start + size, {piece.block, piece.size - size});
    piece = {piece.block, size};
    return start;
  }

  void add_hole(char* start, Piece piece) {
    pieces_[start] = {piece.block, piece.size, true, holes_.emplace(piece.size, start)};
  }

  Pieces::iterator merge_with_holes(Pieces::iterator piece) {
    auto is_hole = [block = piece->second.block](Pieces::iterator other) {
      return other->second.free && other->second.block == block;
    };
    if (auto next = std::next(piece); next != pieces_.end() && is_hole(next)) {
      holes_.erase(next->second.hole);
      piece->second.size += next->second.size;
      pieces_.erase(next);
    }
    if (piece == pieces_.begin() || !is_hole(std::prev(piece))) return piece;
    auto previous = std::prev(piece);
    holes_.erase(previous->second.hole);
    previous->second.size += piece->second.size;
    pieces_.erase(piece);
    return previous;
  }

  Process& process_;
  int node_;
  Pieces pieces_;
  Holes holes_;
  std::deque<char*> cache_;
  size_t shared_blocks_ = 0;
};
