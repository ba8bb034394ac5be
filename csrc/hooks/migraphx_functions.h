// The functions of MIGraphX's C API, and the hooks that stand in front of them.
#pragma once

#include <string>

namespace ortrocm::hooks::migraphx {

constexpr int kSuccess = 0, kFailure = 4;  // migraphx_status

// A function of MIGraphX, less the prefix of its name. Its address is set before it is hooked.
struct Function {
  const char* name;
  void* address = nullptr;

  std::string symbol() const { return std::string("migraphx_") + name; }

  template <class... Arguments>
  int operator()(Arguments... arguments) const {
    return address ? reinterpret_cast<int (*)(Arguments...)>(address)(arguments...) : kFailure;
  }
};

// MIGraphX's own function behind each hook.
template <auto hook>
Function behind{};

struct Hook {
  Function& real;
  void* replacement;  // null for a function that only we call
};

template <auto replacement>
Hook hook(const char* name) {
  behind<replacement>.name = name;
  return {behind<replacement>, reinterpret_cast<void*>(replacement)};
}

}  // namespace ortrocm::hooks::migraphx
