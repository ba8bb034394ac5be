#include "probe.h"

namespace ortrocm {

Probe probe_memory(const Hip* hip, int ordinal, const SmiQuery* smi) {
  Probe probe;
  auto ask = [&](const std::string& source, auto query) {
    try {
      probe.memory = query();
      probe.source = source;
    } catch (const std::runtime_error& error) {
      probe.failures.push_back(source + ": " + error.what());
    }
  };
  if (hip) ask("hip", [&] { return hip->memory(ordinal); });
  if (smi && probe.source.empty()) ask("rocm_smi", [&] { return rocm_smi_memory(*smi); });
  return probe;
}

}  // namespace ortrocm
