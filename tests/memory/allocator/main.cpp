// Runs the tests that are named, or else all.
#include <vector>

#include "check.h"

int main(int count, char** arguments) {
  std::vector<std::string> names(arguments + 1, arguments + count);
  if (names.empty())
    for (auto& test : tests) names.push_back(test.first);
  for (auto& name : names) {
    fprintf(stderr, "%s\n", name.c_str());
    tests.at(name)();
  }
  printf("%zu passed\n", names.size());
}
