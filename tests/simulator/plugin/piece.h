// One piece of a graph, and the one program that the stand-in plugin has for it.
#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <thread>

#include "serialise.h"
#include "variant.h"

struct Settings {
  int device_id = 0;
  bool fp16 = false, exhaustive_tune = false, cpu_control_flow = false;
  std::string cache_dir;
  void* user_stream = nullptr;
};

class Piece : public OrtNodeComputeInfo {
 public:
  using Shapes = std::vector<std::vector<int64_t>>;

  // With fixed shapes it compiles now, otherwise in its first run.
  Piece(const Settings& settings, Handle target, Ort::ConstGraph graph, Ort::ConstNode fused,
        size_t index)
      : OrtNodeComputeInfo{ORT_API_VERSION},
        settings_(settings),
        target_(target),
        index_(index),
        path_(graph.GetModelPath()),
        model_(onnx::model(graph, fused)) {
    CreateState = [](auto*, auto*, void**) -> OrtStatus* { return nullptr; };
    ReleaseState = [](auto*, void*) {};
    Compute = [](auto* self, void*, OrtKernelContext* context) {
      return attempt([&] { static_cast<Piece*>(self)->run(Ort::KernelContext(context)); });
    };
    Shapes shapes;
    bool fixed = true;
    for (auto input : fused.GetInputs()) {
      inputs_.push_back(input.GetName());
      auto& shape = shapes.emplace_back(input.TypeInfo().GetTensorTypeAndShapeInfo().GetShape());
      fixed &= !shape.empty() && std::count(shape.begin(), shape.end(), -1) == 0;
    }
    if (fixed) compile();
    if (fixed) shapes_ = shapes;
    if (kVariant.like_the_fork && !settings_.cache_dir.empty()) preload();
  }

 private:
  // The fork hashes as many bytes of the dimensions as there are dimensions (make_hash).
  static std::string short_key(const Shapes& shapes) {
    std::vector<int64_t> all;
    for (auto& shape : shapes) all.insert(all.end(), shape.begin(), shape.end());
    std::string key;
    for (size_t i = 0; i < all.size(); ++i)
      key += "-" + std::to_string(reinterpret_cast<const uint8_t*>(all.data())[i]);
    return key;
  }

  std::string file_prefix() const { return path_.stem().string() + "-" + std::to_string(index_); }

  // The fork loads all its files on other threads (preload_mxr_cache_from_disk).
  void preload() {
    for (auto& file : std::filesystem::directory_iterator(settings_.cache_dir)) {
      std::string name = file.path().stem();
      if (file.path().extension() != ".mxr" || name.rfind(file_prefix(), 0) != 0) continue;
      std::thread([&] {
        auto options = make(migraphx_file_options_destroy, migraphx_file_options_create);
        programs_[name.substr(file_prefix().size())] =
            make(migraphx_program_destroy, migraphx_load, file.path().c_str(), options.get());
      }).join();
    }
  }

  // The fork keeps every program that it has had.
  void find_or_compile(const Shapes& shapes) {
    if (!kVariant.like_the_fork) return compile(shapes);
    Handle& kept = programs_[short_key(shapes)];
    if (!kept) compile(shapes), kept = program_;
    program_ = kept;
  }

  // Like AMD's, this name tells neither the weights nor the precision.
  std::string cache_file(const Shapes& shapes) const {
    if (settings_.cache_dir.empty()) return "";
    std::string name = file_prefix();
    if (kVariant.like_the_fork)
      return settings_.cache_dir + "/" + name + short_key(shapes) + ".mxr";
    for (auto& shape : shapes)
      for (int64_t length : shape) name += "-" + std::to_string(length);
    return settings_.cache_dir + "/" + name + ".mxr";
  }

  void compile(const Shapes& shapes = {}) {
    auto file_options = make(migraphx_file_options_destroy, migraphx_file_options_create);
    std::string file = cache_file(shapes);
    if (std::filesystem::exists(file)) try {
        program_ = make(migraphx_program_destroy, migraphx_load, file.c_str(), file_options.get());
        return;
      } catch (const std::exception&) {  // AMD's compiles then (load_compiled_program in mgx_ep.cc)
      }
    for (size_t i = 0; i < shapes.size(); ++i)
      check(migraphx_onnx_options_set_input_parameter_shape(parsing_.get(), inputs_[i].c_str(),
                                                            shapes[i].data(), shapes[i].size()));
    check(
        migraphx_onnx_options_set_external_data_path(parsing_.get(), path_.parent_path().c_str()));
    program_ = make(migraphx_program_destroy, migraphx_parse_onnx_buffer, model_.data(),
                    model_.size(), parsing_.get());
    if (settings_.fp16) check(migraphx_quantize_fp16(program_.get()));
    auto options = make(migraphx_compile_options_destroy, migraphx_compile_options_create);
    check(migraphx_compile_options_set_fast_math(options.get(), false));
    check(migraphx_compile_options_set_exhaustive_tune_flag(options.get(),
                                                            settings_.exhaustive_tune));
    check(migraphx_program_compile(program_.get(), target_.get(), options.get()));
    if (!file.empty()) check(migraphx_save(program_.get(), file.c_str(), file_options.get()));
  }

  // It compiles on whichever GPU is the thread's, and nothing keeps two runs apart.
  void run(Ort::KernelContext context) {
    void* stream = context.GetGPUComputeStream();
    if (index_ > 0 && stream) {
      fputs("AMD's plugin crashes here: a CPU node lies between two of its pieces.\n", stderr);
      abort();
    }
    Shapes shapes;
    for (size_t i = 0; i < inputs_.size(); ++i)
      shapes.push_back(context.GetInput(i).GetTensorTypeAndShapeInfo().GetShape());
    if (shapes != shapes_) find_or_compile(shapes);
    shapes_ = shapes;
    check_hip(hipSetDevice(settings_.device_id));
    if (kVariant.take_scratch && !scratch_) {
      void* pointer = nullptr;
      check_hip(kVariant.take_scratch(&pointer, 4 << 20, stream));
      scratch_ = {pointer, [](void* own) { kVariant.free_scratch(own, nullptr); }};
    }

    auto wanted = make(migraphx_program_parameter_shapes_destroy,
                       migraphx_program_get_parameter_shapes, program_.get());
    auto given = make(migraphx_program_parameters_destroy, migraphx_program_parameters_create);
    auto pass = [&](const std::string& name, auto data_for) {
      void* shape = nullptr;
      check(migraphx_program_parameter_shapes_get(&shape, wanted.get(), name.c_str()));
      auto argument =
          make(migraphx_argument_destroy, migraphx_argument_create, shape, data_for(shape));
      check(migraphx_program_parameters_add(given.get(), name.c_str(), argument.get()));
    };
    for (size_t i = 0; i < inputs_.size(); ++i)
      pass(inputs_[i], [&](void*) { return context.GetInput(i).GetTensorRawData(); });
    for (size_t i = 0; i < context.GetOutputCount(); ++i)
      pass("main:#output_" + std::to_string(i), [&](void* shape) {
        const int64_t* lengths = nullptr;
        size_t rank = 0;
        check(migraphx_shape_lengths(&lengths, &rank, shape));
        return context.GetOutput(i, lengths, rank).GetTensorMutableRawData();
      });
    make(migraphx_arguments_destroy, migraphx_program_run_async, program_.get(), given.get(),
         stream, "ihipStream_t");
    if (kVariant.waits_for_kernels()) check_hip(hipStreamSynchronize(stream));
  }

  Settings settings_;
  Handle target_;
  size_t index_;
  std::filesystem::path path_;
  std::string model_;
  std::vector<std::string> inputs_;
  Shapes shapes_;  // that the program is for
  std::map<std::string, Handle> programs_;
  Handle scratch_;
  Handle parsing_ = make(migraphx_onnx_options_destroy, migraphx_onnx_options_create);
  Handle program_ = make(migraphx_program_destroy, migraphx_program_create);
};
