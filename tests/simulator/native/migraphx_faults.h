// The faults that a test can switch on in the stand-in MIGraphX. state.h lists the switches.
#pragma once

#include <cmath>
#include <csignal>
#include <cstdio>

#include "migraphx_graph.h"
#include "state.h"

namespace faults {

inline std::string faulty_operator() { return driver().faulty_operator; }

inline bool affect(const Graph& graph) {
  return faulty_operator().empty() || graph.operator_names.count(faulty_operator());
}

inline void fail_if(bool switched_on, const Graph& graph, const std::string& action) {
  if (!switched_on || !affect(graph)) return;
  std::string culprit = faulty_operator().empty() ? "" : " at " + faulty_operator();
  throw std::runtime_error("the simulator was told to fail this " + action + culprit);
}

inline void while_compiling(const Graph& graph) {
  if (driver().compiler_prints) {
    puts("The stand-in MIGraphX is compiling.");
    fflush(stdout);
  }
  if (driver().compiler_crash && affect(graph)) raise(driver().compiler_crash);
  fail_if(driver().compile_error, graph, "compile");
}

inline void before_running(const Graph& graph) { fail_if(driver().run_error, graph, "run"); }

// Spoils the result of each node of the faulty operator or, if none is named, each output. A number
// grows by a share of its size, and by at least that share of 1, so that zeros go wrong too.
inline void after_step(const Step& step, const Value& result, float* numbers) {
  if (!driver().wrong_answers && !driver().nan_answers) return;
  if (result.type.element != TensorType::kFloat) return;
  bool is_output = result.place == Value::kParameter;
  if (faulty_operator().empty() ? !is_output : step.operator_name != faulty_operator()) return;
  float share = driver().nan_answers ? NAN : driver().wrong_answers / 100.f;
  std::transform(numbers, numbers + element_count(result.type.lengths), numbers,
                 [=](float number) { return number + share * std::max(std::abs(number), 1.f); });
}

}  // namespace faults
