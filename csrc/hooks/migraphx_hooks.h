// What a provider calls in place of MIGraphX's C API (src/api/include/migraphx/migraphx.h).
//
// The hooks write down all that a program is made from, and ask an adviser what to do whenever one
// is parsed or compiled. The provider's handle of a program is then a token of ours, which can
// stand for a program from a file, one that was kept, or one that is parsed only when it is needed.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "../memory/call.h"
#include "../query/hip.h"
#include "migraphx_options.h"
#include "shared_weights.h"

namespace ortrocm::hooks::migraphx {

// What is done to a program after it is parsed, in order: quantisation, target, compile options.
using Steps = std::vector<std::string>;

// What it takes to parse and quantise a program later. Another process mostly does that instead.
struct Source {
  std::string_view content;
  std::string copy;  // holds the content if the provider's own buffer is a temporary
  Options options;
  std::vector<std::function<int(void*)>> quantisations;
};

struct Program {
  std::shared_ptr<void> real;      // null until it is parsed or loaded
  std::shared_ptr<Source> source;  // until it is compiled
  bool uncalibrated = false;       // the adviser knows that no int8 or fp8 step will come
  bool parses_at_once =
      false;           // so that a failure leaves the provider its old program, as on stock
  int64_t ticket = 0;  // the adviser's name for it; with 0, the provider has MIGraphX's own handle
  Steps steps;
  std::optional<Steps> compiled_by;  // if it is a kept one, on which no step is taken again
};

// One of the provider's calls, on which the adviser is asked.
struct Request {
  enum Kind { kParse, kCompile, kLoad, kSave };

  Kind kind;
  memory::Call& call;
  int device;            // the thread's current GPU, for which MIGraphX compiles
  bool complete = true;  // every object in the call has been seen from its creation
  Program program = {};

  // kParse: the adviser may give the program a ticket, and then a kept one to stand for.
  // kCompile has the content too, if the program has a ticket.
  std::string_view content = {};
  Options options = {};

  // kCompile: the adviser may take these steps. If it leaves no status, the program is compiled.
  // The thread that takes them must be in `call`, and have `device` as its current GPU.
  // `compile` needs the process's turn.
  std::function<int()> compile = {};
  std::optional<int> status = {};
  bool abandoned = false;  // its caller has stopped waiting, so a failure is not MIGraphX's
  // If the adviser sets `weights`, the program shares them, and `uploads` is brought up to date.
  std::shared_ptr<SharedWeights> weights = {};
  Uploads uploads = {};
  // After a compile, this frees that program first, since there may be no room for both. If that
  // one could not be compiled again, it stays and nothing is loaded.
  int load(const std::string& path);
  int save(const std::string& path) const;

  // kLoad and kSave: whether the provider's own use of a file goes ahead.
  bool allowed = false;
};

using Adviser = void (*)(Request&);

// Hooks the loaded library at `path`. The first call decides the copy of MIGraphX. Returns the
// functions of MIGraphX that it imports and that do not come here.
// It takes the loader's lock, and must not run on two threads at once.
std::vector<std::string> install(const std::string& path, const Hip& hip, Adviser adviser);

}  // namespace ortrocm::hooks::migraphx
