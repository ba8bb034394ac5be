// A test is `TEST(name) { ... }`. The first CHECK that fails ends the program.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

inline std::map<std::string, void (*)()> tests;

#define TEST(name)                                                  \
  static void name();                                               \
  static const bool has_##name = tests.emplace(#name, name).second; \
  static void name()

#define CHECK(...)                                                            \
  do {                                                                        \
    if (__VA_ARGS__) break;                                                   \
    fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #__VA_ARGS__); \
    _Exit(1);                                                                 \
  } while (false)
