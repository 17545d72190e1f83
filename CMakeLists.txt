# This file runs setup_ops.py on every build. That script compiles only what its sources, flags and environment change.
#
#   cmake -S . -B build -G Ninja -DPython_EXECUTABLE=$(which python) && cmake --build build
#   export FASTDEPLOY_OPS_LIBRARY=$PWD/build/fastdeploy_ops_native.so
cmake_minimum_required(VERSION 3.18)
project(fastdeploy_ops LANGUAGES NONE)

option(FD_FORCE_CUDA "Compile the CUDA code even against CPU-only Paddle, as a check" OFF)
set(FD_BUILDING_ARCS "$ENV{FD_BUILDING_ARCS}" CACHE STRING "GPU architectures, such as [80, 90]")

set(Python_FIND_UNVERSIONED_NAMES FIRST)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

# A CMake list such as 80;90 would become two words of the command.
string(REPLACE ";" "," architectures "${FD_BUILDING_ARCS}")
set(settings "FD_BUILDING_ARCS=${architectures}")
if(CMAKE_CXX_COMPILER)
  list(APPEND settings "CXX=${CMAKE_CXX_COMPILER}")
endif()
if(CMAKE_CXX_FLAGS)
  list(APPEND settings "CXXFLAGS=${CMAKE_CXX_FLAGS}")
endif()

set(options --output "${PROJECT_BINARY_DIR}")
if(FD_FORCE_CUDA)
  list(APPEND options --cuda)
endif()

add_custom_target(fastdeploy_ops_native ALL
  COMMAND "${CMAKE_COMMAND}" -E env ${settings} "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/setup_ops.py" ${options}
  BYPRODUCTS fastdeploy_ops_native.so
  USES_TERMINAL VERBATIM)
