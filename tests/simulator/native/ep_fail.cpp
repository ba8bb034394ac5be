// A custom operator, test:FailOnce, whose first run makes ONNX Runtime raise a real EPFail.
// The wheels ship no C header, so the API's functions are taken by their fixed positions.
#include <cstddef>
#include <cstdint>

namespace {

enum { kCreateStatus = 0, kCreateDomain = 26, kAddToDomain = 27, kAddDomain = 28 };
constexpr int kEpFail = 11, kFloat = 1;
void* const* api;
bool failed = false;

template <class... Arguments>
void* call(int position, Arguments... arguments) {
  return reinterpret_cast<void* (*)(Arguments...)>(api[position])(arguments...);
}

size_t zero() { return 0; }
size_t one() { return 1; }
int float_type() { return kFloat; }
const char* name() { return "FailOnce"; }
void* create(void*, void*, void*, void** kernel) { return *kernel = &failed, nullptr; }
void* compute() {
  if (failed) return nullptr;
  failed = true;
  return call(kCreateStatus, kEpFail, "the device was lost");
}

template <class Function>
void* slot(Function* function) {
  return reinterpret_cast<void*>(function);
}

// OrtCustomOp at API version 16.
struct {
  uint32_t version = 16;
  void* functions[18] = {nullptr,          slot(name),   slot(zero),   slot(float_type), slot(one),
                         slot(float_type), slot(one),    nullptr,      slot(zero),       slot(zero),
                         slot(zero),       slot(zero),   slot(one),    slot(one),        slot(one),
                         slot(one),        slot(create), slot(compute)};
} op;

}  // namespace

extern "C" void* RegisterCustomOps(void* options, void* const* (*const* get_api)(uint32_t)) {
  api = (*get_api)(16);
  void* domain = nullptr;
  call(kCreateDomain, "test", &domain);
  call(kAddToDomain, domain, &op);
  return call(kAddDomain, options, domain);
}
