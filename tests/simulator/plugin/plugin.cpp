// A stand-in for AMD's MIGraphX plugin, written against ONNX Runtime's public plugin interface.
// It behaves as onnxruntime-ep-amdgpu a2ea3b2 does, faults included. It has no pinned memory, HIP
// graphs, padding, int8 or EPContext, and takes no subgraph.
#include <atomic>
#include <deque>
#include <set>

#include "memory.h"
#include "piece.h"

namespace {

const std::set<std::string> kOptionsWithoutEffect = {"bf16_enable",      "compute_mode",
                                                     "disable_caching",  "force_recompile",
                                                     "hip_graph_enable", "max_dynamic_batch"};

// They come as session entries, "ep.<the registered name in lower case>.<option>".
Settings read_settings(std::string name, const OrtSessionOptions* options) {
  std::transform(name.begin(), name.end(), name.begin(), tolower);
  OrtKeyValuePairs* entries = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(options, &entries));
  Settings settings;
  std::map<std::string, bool*> switches = {{"fp16_enable", &settings.fp16},
                                           {"migraphx_fp16_enable", &settings.fp16},
                                           {"exhaustive_tune", &settings.exhaustive_tune},
                                           {"cpu_control_flow", &settings.cpu_control_flow}};
  for (auto [entry, value] : Ort::KeyValuePairs(entries).GetKeyValuePairs()) {
    if (entry.rfind("ep.", 0) != 0) continue;
    std::string prefix = "ep." + name + ".";
    std::string key = entry.rfind(prefix, 0) == 0 ? entry.substr(prefix.size()) : entry;
    if (key == "device_id") {
      settings.device_id = std::stoi(value);
    } else if (key == "cache_dir") {
      settings.cache_dir = value;
    } else if (kVariant.like_the_fork && key == "user_compute_stream") {
      settings.user_stream = reinterpret_cast<void*>(std::stoull(value));
    } else if (switches.count(key)) {
      if (!std::set<std::string>{"0", "1", "false", "true", "False", "True"}.count(value))
        throw std::runtime_error("Failed to parse provider option \"" + key + "\": " + value);
      *switches[key] = value == "1" || tolower(value[0]) == 't';
    } else if (!kOptionsWithoutEffect.count(key)) {
      throw std::runtime_error("Unknown provider option: \"" + key + "\".");
    }
  }
  if (const char* folder = getenv("ORT_MIGRAPHX_CACHE_DIR"); folder && *folder)
    settings.cache_dir = folder;
  return settings;
}

bool is_supported(Ort::ConstNode node) {
  size_t count = 0;
  check(migraphx_get_onnx_operators_size(&count));
  for (size_t i = 0; i < count; ++i) {
    const char* name = nullptr;
    check(migraphx_get_onnx_operator_name_at_index(&name, i));
    if (node.GetOperatorType() == name) return node.GetSubgraphs().empty();
  }
  return false;
}

// Each stretch of nodes that MIGraphX knows is a piece, which takes its weights with it.
void claim_pieces(Ort::ConstGraph graph, OrtEpGraphSupportInfo* claims) {
  if (graph.GetParentNode()) return;
  std::vector<std::vector<const OrtNode*>> pieces(1);
  for (auto node : graph.GetNodes())
    is_supported(node) ? pieces.back().push_back(node) : void(pieces.emplace_back());
  OrtNodeFusionOptions fusion{ORT_API_VERSION, true};
  for (auto& nodes : pieces)
    if (!nodes.empty())
      Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(claims, nodes.data(),
                                                                          nodes.size(), &fusion));
}

// It goes by the option device_id, and not by the device that it was attached with.
struct Provider : OrtEp {
  std::string name;
  Settings settings;
  Handle target = make(migraphx_target_destroy, migraphx_target_create, "gpu");
  std::deque<Piece> pieces;

  Provider(std::string name, const OrtSessionOptions* options)
      : OrtEp{ORT_API_VERSION}, name(name), settings(read_settings(name, options)) {
    check_hip(hipSetDevice(settings.device_id));
    GetName = [](auto* self) noexcept { return static_cast<const Provider*>(self)->name.c_str(); };
    GetCapability = [](auto*, auto* graph, auto* claims) noexcept {
      return attempt([&] { claim_pieces(Ort::ConstGraph(graph), claims); });
    };
    Compile = [](auto* base, auto** graphs, auto** fused, size_t count, auto** out,
                 auto**) noexcept {
      auto& self = *static_cast<Provider*>(base);
      return attempt([&] {
        for (size_t i = 0; i < count; ++i)
          out[i] = &self.pieces.emplace_back(self.settings, self.target, Ort::ConstGraph(graphs[i]),
                                             Ort::ConstNode(fused[i]), self.pieces.size());
      });
    };
    ReleaseNodeComputeInfos = [](auto*, auto**, size_t) noexcept {};
    CreateSyncStreamForDevice = [](auto* self, auto*, auto** out) noexcept {
      const Settings& settings = static_cast<Provider*>(self)->settings;
      return attempt([&] { *out = new Stream(settings.device_id, settings.user_stream); });
    };
  }
};

struct Factory : OrtEpFactory {
  std::string name;
  std::deque<Allocator> allocators;  // by HIP ordinal
  Copier copier;
  std::atomic<int> sessions_without_streams{0};

  static Factory& of(const OrtEpFactory* self) {
    return *static_cast<Factory*>(const_cast<OrtEpFactory*>(self));
  }

  explicit Factory(const char* name) : OrtEpFactory{ORT_API_VERSION}, name(name) {
    GetName = [](auto* self) noexcept { return of(self).name.c_str(); };
    GetVendor = [](auto*) noexcept { return "AMD"; };
    GetVendorId = [](auto*) noexcept { return kAmd; };
    GetVersion = [](auto*) noexcept { return "1.0.0"; };
    GetSupportedDevices = [](auto* self, auto* found, size_t count, auto** out, size_t most,
                             size_t* listed) noexcept {
      return attempt([&] { *listed = of(self).list_devices({found, found + count}, out, most); });
    };
    CreateEp = [](auto* self, auto*, auto*, size_t devices, auto* options, auto*,
                  auto** out) noexcept {
      return attempt([&] {
        if (devices > 1) throw std::runtime_error("the plugin takes one device");
        auto* provider = new Provider(of(self).name, options);
        of(self).sessions_without_streams += provider->settings.cpu_control_flow;
        *out = provider;
      });
    };
    ReleaseEp = [](auto* self, auto* base) noexcept {
      std::unique_ptr<Provider> provider(static_cast<Provider*>(base));
      of(self).sessions_without_streams -= provider->settings.cpu_control_flow;
    };
    CreateAllocator = [](auto* self, auto* info, auto*, auto** out) noexcept {
      int ordinal = Ort::ConstMemoryInfo(info).GetDeviceId();
      return attempt([&] { *out = &of(self).allocators.at(ordinal); });
    };
    ReleaseAllocator = [](auto*, auto*) noexcept {};
    CreateDataTransfer = [](auto* self, auto** out) noexcept {
      return attempt([&] { *out = &of(self).copier; });
    };
    IsStreamAware = [](auto* self) noexcept { return of(self).sessions_without_streams == 0; };
    CreateSyncStreamForDevice = [](auto*, auto* device, auto*, auto** out) noexcept {
      return attempt([&] { *out = new Stream(Ort::GetEpApi().MemoryDevice_GetDeviceId(device)); });
    };
  }

  // The kernel's cards and HIP's ordinals are paired in order, whether or not they are the same
  // GPU.
  size_t list_devices(std::vector<const OrtHardwareDevice*> found, OrtEpDevice** out, size_t most) {
    int visible = 0;
    check_hip(hipGetDeviceCount(&visible));
    for (auto* each : found) {
      Ort::ConstHardwareDevice card(each);
      if (card.Type() != OrtHardwareDeviceType_GPU || card.VendorId() != kAmd) continue;
      size_t ordinal = allocators.size();
      if (ordinal == std::min<size_t>(visible, most)) break;
      out[ordinal] = Ort::EpDevice(*this, card).release();
      auto& info = allocators.emplace_back(ordinal).info;
      Ort::ThrowOnError(Ort::GetEpApi().EpDevice_AddAllocatorInfo(out[ordinal], info));
    }
    return allocators.size();
  }
};

}  // namespace

extern "C" {

OrtStatus* CreateEpFactories(const char* name, const OrtApiBase* base, const OrtLogger*,
                             OrtEpFactory** out, size_t, size_t* count) {
  Ort::InitApi(base->GetApi(ORT_API_VERSION));
  *count = 1;
  return attempt([&] { *out = new Factory(name); });
}

OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete static_cast<Factory*>(factory);
  return nullptr;
}
}
