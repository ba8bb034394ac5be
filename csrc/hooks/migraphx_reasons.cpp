// MIGraphX reports a failure as `std::cerr << function << ": Error: " << ex.what()`, and older
// releases begin with "MIGraphX Error: " (try_ in src/api/api.cpp). These hooks are on that
// library's own imports of libstdc++, so neither std::cerr nor the descriptor is touched, and
// nobody else's output passes through here.
#include "migraphx_reasons.h"

#include <string_view>

#include "../memory/lock.h"
#include "current_call.h"
#include "loaded_library.h"

namespace ortrocm::hooks::migraphx {
namespace {

// std::operator<<(ostream&, const char*), and std::__ostream_insert, which it is once inlined.
constexpr char kPrintText[] = "_ZStlsISt11char_traitsIcEERSt13basic_ostreamIcT_ES5_PKc";
constexpr char kPrintBytes[] =
    "_ZSt16__ostream_insertIcSt11char_traitsIcEERSt13basic_ostreamIT_T0_ES6_PKS3_l";
constexpr size_t kLongestReason = 2000;

void* (*real_print_text)(void*, const char*) = nullptr;
void* (*real_print_bytes)(void*, const char*, long) = nullptr;

void note_printed(std::string_view text) {
  static thread_local bool reason_is_next = false;
  bool is_heading = text == ": Error: " || text == "MIGraphX Error: ";
  if (!std::exchange(reason_is_next, is_heading) || !current_call) return;
  memory::Lock lock;
  current_call->model->failure_reason = text.substr(0, kLongestReason);
}

void* print_text(void* stream, const char* text) {
  if (text) note_printed(text);
  return real_print_text(stream, text);
}

void* print_bytes(void* stream, const char* bytes, long size) {
  note_printed({bytes, static_cast<size_t>(size)});
  return real_print_bytes(stream, bytes, size);
}

template <class Print>
void listen_to(const LoadedLibrary& library, const char* symbol, Print*& real, Print* replacement) {
  if (!real) real = reinterpret_cast<Print*>(library.target_of(symbol));
  if (real)
    library.redirect(symbol, reinterpret_cast<void*>(real), reinterpret_cast<void*>(replacement));
}

}  // namespace

void note_reasons(const std::string& path) {
  LoadedLibrary library = LoadedLibrary::at(path);
  listen_to(library, kPrintText, real_print_text, print_text);
  listen_to(library, kPrintBytes, real_print_bytes, print_bytes);
}

}  // namespace ortrocm::hooks::migraphx
