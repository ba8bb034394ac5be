// Placement new, for an object that another library makes with plain new.
#pragma once

#include <string>

namespace ortrocm::hooks {

// Hooks operator new in the library whose file name starts so. It takes the loader's lock.
void prepare_placement(const std::string& prefix);

// While it lasts, this thread's next operator new in that library returns `place`, if it asks
// for nearly as much as is there and no more. `place` must have come from operator new itself.
// A process may have only one at a time.
struct Placement {
  explicit Placement(void* place);
  ~Placement();
};

}  // namespace ortrocm::hooks
