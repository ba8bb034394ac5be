#include "migraphx_graph.h"

#include <fstream>

namespace {

// Field numbers, from onnx.proto.
enum { kGraphNode = 1, kGraphWeight = 5, kGraphInput = 11, kGraphOutput = 12 };
enum { kNodeInput = 1, kNodeOutput = 2, kNodeOperator = 4, kNodeAttribute = 5 };
enum { kTensorDims = 1, kTensorElement = 2, kTensorName = 8, kTensorExternal = 13 };
enum { kTensorFloats = 4, kTensorInt32s = 5, kTensorInt64s = 7, kTensorRaw = 9 };
enum { kDimensionValue = 1, kDimensionName = 2 };
constexpr int kFloat = TensorType::kFloat;

std::string name_of(Message value_info) { return value_info[1].text(); }
int element_of(Message value_info) { return value_info[2][1].integer(1); }
std::vector<Message> dimensions_of(Message value_info) { return value_info[2][1][2].all(1); }

size_t element_size(int element) {
  static const size_t sizes[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8};
  if (size_t(element) < std::size(sizes) && sizes[element]) return sizes[element];
  throw std::runtime_error("unsupported element type " + std::to_string(element));
}

std::string read_external(Message tensor, const std::string& folder, size_t size) {
  std::map<std::string, std::string> entries = {{"offset", "0"}};
  for (Message entry : tensor.all(kTensorExternal)) entries[entry[1].text()] = entry[2].text();
  std::string path = (folder.empty() ? "" : folder + "/") + entries["location"];
  std::string data(size, 0);
  std::ifstream file(path, std::ios::binary);
  if (!file.seekg(std::stol(entries["offset"])).read(data.data(), size))
    throw std::runtime_error("Failure reading file: " + path);
  return data;
}

// The provider of ONNX Runtime 1.27 fuses the body of a Loop into a node of its own, and then hands
// over the Loop with that node in it. No ONNX parser knows such an operator.
void reject_fused_nodes(Message graph) {
  for (Message node : graph.all(kGraphNode)) {
    if (std::string name = node[kNodeOperator].text(); name.rfind("MGXKernel", 0) == 0)
      throw std::runtime_error("Unknown operator: " + name);
    for (Message attribute : node.all(kNodeAttribute))
      reject_fused_nodes(attribute[operators::kGraph]);
  }
}

}  // namespace

size_t TensorType::bytes() const { return element_count(lengths) * element_size(element); }

Graph::Graph(Source from) : source(std::move(from)) {
  Message graph = Message{source.model}[7];
  reject_fused_nodes(graph);
  Scope scope;
  add_weights(graph, scope);
  add_inputs(graph, scope);
  for (Message node : graph.all(kGraphNode)) operator_names.insert(node[kNodeOperator].text());
  try {
    add_nodes(graph, scope);
  } catch (const NotComputed& what) {
    not_computed = what.what();
    steps.clear();
    add_declared_outputs(graph);
    return;
  }
  add_outputs(graph, scope);
  lay_out_scratch();
}

int Graph::add(Value value) {
  values.push_back(std::move(value));
  return values.size() - 1;
}

void Graph::add_weights(Message graph, Scope& scope) {
  for (Message tensor : graph.all(kGraphWeight)) {
    TensorType type{int(tensor.integer(kTensorElement)), tensor.integers(kTensorDims)};
    std::string_view data = weight_data(tensor, type.bytes());
    operators::require(data.size() == type.bytes(), "a weight's data does not match its shape");
    scope[tensor[kTensorName].text()] = add({Value::kWeight, type, "", data});
  }
}

std::string_view Graph::weight_data(Message tensor, size_t size) {
  if (!tensor.all(kTensorExternal).empty()) {
    std::string& data = source.external_data[tensor[kTensorName].text()];
    if (data.empty()) data = read_external(tensor, source.folder, size);
    return data;
  }
  for (int field : {kTensorRaw, kTensorFloats})
    if (!tensor[field].bytes.empty()) return tensor[field].bytes;
  std::string& data = decoded_.emplace_back();
  for (int field : {kTensorInt32s, kTensorInt64s})
    for (long number : tensor.integers(field))
      data.append(reinterpret_cast<char*>(&number), element_size(tensor.integer(kTensorElement)));
  return data;
}

// As in MIGraphX, a dimension that nobody has given is 1.
void Graph::add_inputs(Message graph, Scope& scope) {
  for (Message input : graph.all(kGraphInput)) {
    std::string name = name_of(input);
    if (scope.count(name)) continue;
    auto dimensions = dimensions_of(input);
    Lengths lengths;
    for (Message dimension : dimensions) lengths.push_back(dimension.integer(kDimensionValue, 1));
    if (source.input_lengths.count(name)) lengths = source.input_lengths[name];
    for (size_t axis = 0; axis < std::min(dimensions.size(), lengths.size()); ++axis)
      if (auto symbol = dimensions[axis][kDimensionName].text(); !symbol.empty())
        symbols_[symbol] = lengths[axis];
    inputs.push_back(scope[name] = add({Value::kParameter, {element_of(input), lengths}, name}));
  }
}

void Graph::add_nodes(Message graph, Scope& scope) {
  for (Message node : graph.all(kGraphNode)) {
    std::string name = node[kNodeOperator].text();
    std::vector<int> operands;
    for (Message input : node.all(kNodeInput))
      if (!input.bytes.empty()) operands.push_back(scope.at(input.text()));
    scope[node[kNodeOutput].text()] =
        name == "Identity" ? operands.at(0) : add_step(name, node, operands);
  }
}

int Graph::add_step(const std::string& name, Message node, std::vector<int> operands) {
  if (!operators::table().count(name)) throw NotComputed(name);
  Shapes shapes;
  for (int operand : operands) {
    if (values[operand].type.element != kFloat) throw NotComputed(name + " on another type");
    shapes.push_back(values[operand].type.lengths);
  }
  Operation operation = operators::table().at(name)(node, shapes);
  int result = add({Value::kScratch, {kFloat, operation.result}});
  steps.push_back({operands, result, operation.compute, name});
  return result;
}

void Graph::make_output(int value) {
  values[value].place = Value::kParameter;
  values[value].name = "main:#output_" + std::to_string(outputs.size());
  outputs.push_back(value);
}

// The last step writes straight into the caller's buffer. What lives elsewhere is copied there.
void Graph::add_outputs(Message graph, const Scope& scope) {
  for (Message output : graph.all(kGraphOutput)) {
    int value = scope.at(name_of(output));
    if (values[value].place != Value::kScratch) {
      auto copy = [size = values[value].type.bytes()](const Operands& from, float* to) {
        memmove(to, from[0], size);
      };
      steps.push_back({{value}, add({Value::kScratch, values[value].type}), copy});
      value = steps.back().result;
    }
    make_output(value);
  }
}

// Without the steps, the shapes are those that the model declares. The scratch is then a guess:
// four times the largest output.
void Graph::add_declared_outputs(Message graph) {
  for (Message output : graph.all(kGraphOutput)) {
    TensorType type{element_of(output), {}};
    for (Message dimension : dimensions_of(output)) {
      auto symbol = symbols_.find(dimension[kDimensionName].text());
      long length = symbol == symbols_.end() ? -1 : symbol->second;
      type.lengths.push_back(dimension.integer(kDimensionValue, length));
      if (type.lengths.back() < 0)
        throw std::runtime_error("the stand-in cannot find the shape after " + not_computed);
    }
    make_output(add({Value::kScratch, type}));
    scratch_size = std::max(scratch_size, 4 * type.bytes());
  }
}

// Values that are never alive together share memory, as after MIGraphX's memory_coloring pass.
void Graph::lay_out_scratch() {
  std::map<int, size_t> last_use;
  for (size_t i = 0; i < steps.size(); ++i)
    for (int operand : steps[i].operands) last_use[operand] = i;
  std::map<size_t, int> placed;  // by offset
  for (size_t i = 0; i < steps.size(); ++i) {
    Value& result = values[steps[i].result];
    if (result.place != Value::kScratch) continue;
    for (auto other = placed.begin(); other != placed.end();)
      other = last_use[other->second] < i ? placed.erase(other) : std::next(other);
    for (auto [offset, other] : placed)
      if (offset < result.offset + result.type.bytes())
        result.offset = offset + values[other].type.bytes();
    if (result.type.bytes()) placed[result.offset] = steps[i].result;
    scratch_size = std::max(scratch_size, result.offset + result.type.bytes());
  }
}
