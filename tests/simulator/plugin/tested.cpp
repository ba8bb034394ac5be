// AMD's plugin at a2ea3b2.
#include "variant.h"

const Variant kVariant{false, [] { return true; }, nullptr, nullptr};
