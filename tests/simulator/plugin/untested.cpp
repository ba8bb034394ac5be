// No real build, but what has been read of AMD's fork and of later plugins, all in one.
#include <cstdlib>

#include "variant.h"

extern "C" int hipMallocAsync(void**, size_t, void*);
extern "C" int hipFreeAsync(void*, void*);

const Variant kVariant{true, [] { return getenv("ORT_MIGRAPHX_LEGACY_COMPUTE_SYNC") != nullptr; },
                       hipMallocAsync, hipFreeAsync};
