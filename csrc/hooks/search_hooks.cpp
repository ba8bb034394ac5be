#include "search_hooks.h"

#include "current_call.h"

namespace ortrocm::hooks {
namespace {

// The forward and the backward search have one signature (miopen.h).
template <int Direction, class... Arguments>
struct SearchHook {
  static inline int (*real)(Arguments...) = nullptr;

  static int search(Arguments... arguments) {
    return record_failure(real(arguments...), memory::Step::kSearch);
  }

  static void install(const LoadedLibrary& provider, const char* name) {
    void *target = provider.target_of(name), *hook = reinterpret_cast<void*>(search);
    if (!target || target == hook) return;
    real = reinterpret_cast<int (*)(Arguments...)>(target);
    provider.redirect(name, target, hook);
  }
};

template <int Direction>
using Search = SearchHook<Direction, void*, void*, void*, void*, void*, void*, void*, void*, int,
                          int*, void*, void*, size_t, bool>;

}  // namespace

void hook_algorithm_searches(const LoadedLibrary& provider) {
  Search<0>::install(provider, "miopenFindConvolutionForwardAlgorithm");
  Search<1>::install(provider, "miopenFindConvolutionBackwardDataAlgorithm");
}

}  // namespace ortrocm::hooks
