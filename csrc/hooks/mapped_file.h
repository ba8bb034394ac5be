#pragma once

#include <string>

namespace ortrocm::hooks {

// The name of the file whose code is at this address; empty if there is none. Unlike dladdr it
// does not take the loader's lock, so it is safe on a thread that holds the GIL.
std::string mapped_file_name(const void* address);

}  // namespace ortrocm::hooks
