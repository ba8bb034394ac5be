// The compiling process's ties to its parent.
#pragma once

#include <cstdint>
#include <string>

#include "../protocol.h"

namespace ortrocm::compiler {

// From now on this process dies with its parent, and tells it of a crash. It closes the inherited
// descriptors that are not the job's, which start at `first`.
void attach_to_parent(int first);

void tell_started();

// Returns once the parent has booked that many bytes in all. If it cannot, it kills this process.
void book(uint64_t bytes);

// Tells the outcome, and ends the process without the libraries' exit handlers.
[[noreturn]] void finish(Message::Kind outcome, const std::string& text = "");

}  // namespace ortrocm::compiler
