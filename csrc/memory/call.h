#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "block.h"
#include "hosts.h"
#include "recorder.h"

namespace ortrocm::memory {

class Gpu;
struct Call;

// A step of a vendor's library whose failure matters beyond the run that it ends.
enum class Step {
  kCompile,  // MIGraphX parses, quantises or compiles
  kRun,      // MIGraphX runs a program
  kSearch,   // MIOpen looks for a convolution's algorithm
};

// One native session, as its allocations see it.
struct Model {
  Gpu& gpu;
  std::shared_ptr<Account> account;
  bool pooled;         // its tensors come from the pool, and not from ONNX Runtime's arena
  bool one_at_a_time;  // its runs must not overlap

  // A kernel that is refused memory leaves its cached state half updated, for every thread
  // (rocm/nn/conv.cc, ONNX Runtime 1.17 to 1.22). From then on no answer can be trusted.
  std::optional<Refusal> failure = {};
  // Calls in which a library was refused. It may yet recover: the arena asks again for less.
  std::vector<Call*> doubts = {};

  std::optional<Step> failed_step = {};  // until the call that it has ended reports it
  std::string failure_reason = {};       // in MIGraphX's own words, for as long

  // Its provider holds a program that was never compiled, so no further run may start on it.
  std::atomic<bool> stale = false;

  uint64_t weights = 0;
  bool has_weights_on_host = false;  // that ONNX Runtime takes to be on the GPU
  // Each run or copy in progress has a stream. The provider keeps all that it has made, each with
  // its own BLAS and MIOpen handles.
  size_t streams = 0, most_streams = 0;
  uint64_t kept_by_libraries = 0;  // since it was loaded
};

// One entry into ONNX Runtime, on one thread.
struct Call {
  enum Kind {
    kLoad,
    kRun,
    kCopy,    // binding an input, and other work with no kernels
    kWorker,  // the whole life of a thread that ONNX Runtime started for the model
  };

  std::shared_ptr<Model> model;
  Kind kind;
  bool exclusive = false;  // a second try: it waits for the GPU's other calls, wastes nothing
  bool evicts = true;      // a run may have idle models unloaded to make room for it
  uint64_t expected_weights = 0;  // for kLoad; only a hint

  CallId id = 0;
  bool started = false;
  bool overlapped = false;         // with another call on the GPU
  bool adds_stream = false;        // it has raised the model's `most_streams`
  std::optional<Refusal> failure;  // what has ended it
  std::optional<Refusal> refusal;  // of a library's latest request

  Layout record;
  Recorder recorder;
  std::shared_ptr<Layout> layout;  // that covers it
  std::shared_ptr<Layout> guide;   // that layout, or else the nearest
  Hosts hosts;
  Block* slab = nullptr;
  bool used_pool = false, tried_slab = false, outgrew_layout = false;
  CallId repeats = kNever;  // the run before it, if the last two had its shape and one need
  std::vector<Block*> weight_blocks;
  uint64_t allocated = 0;
  uint64_t taken_by_libraries = 0;
  uint64_t program_needs = 0;  // at the least, if MIGraphX was refused memory for a program
  bool changed_program = false;
  Tally program;                          // of the one that it has compiled or loaded last
  std::pair<const void*, size_t> upload;  // where its latest hipMemcpy went, and the size

  Call(std::shared_ptr<Model> model, Kind kind) : model(std::move(model)), kind(kind) {}

  bool has_stream() const { return kind == kRun || kind == kCopy; }
  Account& account() const { return *model->account; }

  // Blocks that have been used since this call would be wanted again by the next steady run.
  CallId steady_since() const { return outgrew_layout ? kNever : repeats; }

  // A copy runs no kernel, so its model stays sound.
  void fail(Refusal cause) {
    if (model->failure) return;
    failure = cause;
    if (kind != kCopy) model->failure = cause;
  }

  void set_refusal(std::optional<Refusal> latest) {
    auto& doubts = model->doubts;
    if (refusal) doubts.erase(std::find(doubts.begin(), doubts.end(), this));
    if ((refusal = latest)) doubts.push_back(this);
  }
};

// The calls on one GPU, running or waiting for their turn, in the order of their arrival.
struct Calls : std::vector<Call*> {
  Call* find(CallId id) const {
    for (Call* call : *this)
      if (call->id == id) return call;
    return nullptr;
  }
};

}  // namespace ortrocm::memory
