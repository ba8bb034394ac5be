cmake_minimum_required(VERSION 3.18...3.31)
project(ortrocm LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SIZEOF_VOID_P EQUAL 8)
  message(FATAL_ERROR "ortrocm needs 64-bit Linux")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
add_compile_options(-Wall -Wextra)

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_library(common STATIC csrc/counter.cpp csrc/loaded_library.cpp csrc/shared_library.cpp)
target_link_libraries(common PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

pybind11_add_module(_native
  csrc/module.cpp csrc/hip.cpp csrc/lane.cpp csrc/probe.cpp csrc/rocm_smi.cpp csrc/worker.cpp)
pybind11_add_module(_guard
  csrc/guard/module.cpp csrc/guard/books.cpp csrc/guard/hooks.cpp csrc/guard/scope.cpp)
target_link_libraries(_native PRIVATE common)
target_link_libraries(_guard PRIVATE common)

install(TARGETS _native _guard LIBRARY DESTINATION ortrocm)
