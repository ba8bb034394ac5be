// Writes a piece of ONNX Runtime's graph as an ONNX model. Field numbers are from onnx.proto.
#pragma once

#include "../native/protobuf.h"
#include "vendor.h"

namespace onnx {

inline std::string number(int field, uint64_t value) {
  return encode_varint(field << 3) + encode_varint(value);
}

inline std::string value_info(Ort::ConstValueInfo value) {
  auto type = value.TypeInfo().GetTensorTypeAndShapeInfo();
  auto lengths = type.GetShape();
  auto symbols = type.GetSymbolicDimensions();
  std::string shape;
  for (size_t i = 0; i < lengths.size(); ++i)
    shape += encode_field(1, lengths[i] < 0 ? encode_field(2, symbols[i]) : number(1, lengths[i]));
  std::string tensor = number(1, type.GetElementType()) + encode_field(2, shape);
  return encode_field(1, value.GetName()) + encode_field(2, encode_field(1, tensor));
}

// A weight in a file of its own stays there, and MIGraphX reads it at each compile.
inline std::string weight(Ort::ConstValueInfo value) {
  auto type = value.TypeInfo().GetTensorTypeAndShapeInfo();
  std::string tensor = number(2, type.GetElementType()) + encode_field(8, value.GetName());
  for (int64_t length : type.GetShape()) tensor += number(1, length);
  Ort::ExternalInitializerInfo external{nullptr};
  Ort::ThrowOnError(value.GetExternalInitializerInfo(external));
  if (external) {
    auto entry = [](const char* key, const std::string& text) {
      return encode_field(13, encode_field(1, key) + encode_field(2, text));
    };
    return tensor + entry("location", external.GetFilePath()) +
           entry("offset", std::to_string(external.GetFileOffset())) +
           entry("length", std::to_string(external.GetByteSize())) + number(14, 1);
  }
  Ort::ConstValue data{nullptr};
  Ort::ThrowOnError(value.GetInitializer(data));
  auto* bytes = static_cast<const char*>(data.GetTensorRawData());
  return tensor + encode_field(9, {bytes, data.GetTensorSizeInBytes()});
}

// The kinds that the stand-in MIGraphX's operators have.
inline std::string attribute(Ort::ConstOpAttr from) {
  std::string bytes = encode_field(1, from.GetName());
  if (int64_t integer; from.GetType() == ORT_OP_ATTR_INT && from.GetValue(integer).IsOK())
    return bytes + number(3, integer);
  if (float real; from.GetType() == ORT_OP_ATTR_FLOAT && from.GetValue(real).IsOK())
    return bytes + char(2 << 3 | 5) + std::string(reinterpret_cast<char*>(&real), sizeof real);
  if (std::string text; from.GetType() == ORT_OP_ATTR_STRING && from.GetValue(text).IsOK())
    return bytes + encode_field(4, text);
  std::vector<int64_t> integers;
  Ort::ThrowOnError(from.GetValueArray(integers));
  for (int64_t integer : integers) bytes += number(8, integer);
  return bytes;
}

inline std::string node(Ort::ConstNode from) {
  std::string bytes = encode_field(4, from.GetOperatorType());
  for (auto input : from.GetInputs()) bytes += encode_field(1, input ? input.GetName() : "");
  for (auto output : from.GetOutputs()) bytes += encode_field(2, output.GetName());
  for (auto each : from.GetAttributes()) bytes += encode_field(5, attribute(each));
  return bytes;
}

inline std::string model(Ort::ConstGraph graph, Ort::ConstNode fused) {
  std::string bytes;
  for (auto each : graph.GetNodes()) bytes += encode_field(1, node(each));
  for (auto each : graph.GetInitializers())
    if (each.IsConstantInitializer()) bytes += encode_field(5, weight(each));
  for (auto input : fused.GetInputs()) bytes += encode_field(11, value_info(input));
  for (auto output : fused.GetOutputs()) bytes += encode_field(12, value_info(output));
  return encode_field(7, bytes);
}

}  // namespace onnx
