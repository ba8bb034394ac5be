// Why a call of MIGraphX has failed. Its C API returns one status for everything.
#pragma once

#include <string>

namespace ortrocm::hooks::migraphx {

// From now on, each error that the libmigraphx_c at `path` prints is also noted on the model of the
// current call. It is printed as before. This takes the loader's lock.
void note_reasons(const std::string& path);

}  // namespace ortrocm::hooks::migraphx
