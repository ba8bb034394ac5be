// An ONNX model as the stand-in MIGraphX holds it: for one shape of each input.
#pragma once

#include <deque>
#include <set>

#include "migraphx_operators.h"

// All that a graph is made from, and so all that a saved program must hold.
struct Source {
  std::string model;
  std::map<std::string, Lengths> input_lengths;
  std::string folder;                                // where external weights are read from...
  std::map<std::string, std::string> external_data;  // ...into this, by the tensor's name
};

struct TensorType {
  static constexpr int kFloat = 1;

  int element;  // as ONNX numbers them
  Lengths lengths;

  size_t bytes() const;
  bool operator==(const TensorType& other) const {
    return element == other.element && lengths == other.lengths;
  }
};

struct Value {
  enum Place { kParameter, kWeight, kScratch } place;
  TensorType type;
  std::string name = {};       // of a parameter: an input, or the buffer for an output
  std::string_view data = {};  // of a weight
  size_t offset = 0;           // in the scratch memory
};

struct Step {
  std::vector<int> operands;
  int result;
  std::function<void(const Operands&, float*)> compute;
  std::string operator_name = {};  // a copy has none
};

class Graph {
 public:
  explicit Graph(Source);
  Graph(const Graph&) = delete;

  Source source;
  std::vector<Value> values;
  std::vector<int> inputs, outputs;
  std::vector<Step> steps;
  size_t scratch_size = 0;
  std::set<std::string> operator_names;
  std::string not_computed;  // what the stand-in cannot compute; the graph then has no steps

 private:
  using Scope = std::map<std::string, int>;

  int add(Value value);
  void add_weights(Message graph, Scope& scope);
  std::string_view weight_data(Message tensor, size_t size);
  void add_inputs(Message graph, Scope& scope);
  void add_nodes(Message graph, Scope& scope);
  int add_step(const std::string& name, Message node, std::vector<int> operands);
  void add_outputs(Message graph, const Scope& scope);
  void add_declared_outputs(Message graph);
  void make_output(int value);
  void lay_out_scratch();

  std::map<std::string, long> symbols_;  // the named dimensions of the inputs
  std::deque<std::string> decoded_;      // weights that the model does not hold as raw bytes
};
