// One piece of a graph, and the one program that the stand-in plugin has for it.
#pragma once

#include <algorithm>
#include <filesystem>
#include <map>

#include "serialise.h"

struct Settings {
  int device_id = 0;
  bool fp16 = false, exhaustive_tune = false, cpu_control_flow = false;
  std::string cache_dir;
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
  }

 private:
  // Like AMD's, this name tells neither the weights nor the precision.
  std::string cache_file(const Shapes& shapes) const {
    if (settings_.cache_dir.empty()) return "";
    std::string name = path_.stem().string() + "-" + std::to_string(index_);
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
    if (shapes != shapes_) compile(shapes);
    shapes_ = shapes;
    check_hip(hipSetDevice(settings_.device_id));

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
    check_hip(hipStreamSynchronize(stream));
  }

  Settings settings_;
  Handle target_;
  size_t index_;
  std::filesystem::path path_;
  std::string model_;
  std::vector<std::string> inputs_;
  Shapes shapes_;  // that the program is for
  Handle parsing_ = make(migraphx_onnx_options_destroy, migraphx_onnx_options_create);
  Handle program_ = make(migraphx_program_destroy, migraphx_program_create);
};
