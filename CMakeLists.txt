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
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
add_compile_options(-Wall -Wextra)

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS csrc/*/*.cpp)
pybind11_add_module(_native ${sources})
# Each folder compiles as one unit, since pybind11's headers take far longer than our code.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(source ${sources})
  string(REGEX REPLACE ".*/([^/]+)/[^/]+$" "\\1" folder ${source})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
endforeach()
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# It exports hipMalloc and its kin, so that the libraries which it loads bind to those.
file(GLOB compiler_sources CONFIGURE_DEPENDS csrc/compiler/program/*.cpp)
add_executable(ortrocm-compiler ${compiler_sources})
set_target_properties(ortrocm-compiler PROPERTIES ENABLE_EXPORTS ON UNITY_BUILD ON)
target_link_libraries(ortrocm-compiler PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

install(TARGETS _native ortrocm-compiler LIBRARY DESTINATION ortrocm RUNTIME DESTINATION ortrocm)
