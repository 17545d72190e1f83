# Builds the same library as setup_ops.py, incrementally. Sources and flags come from that script.
#
#   cmake -S . -B build -G Ninja -DPython_EXECUTABLE=$(which python) && cmake --build build
#   export FASTDEPLOY_OPS_LIBRARY=$PWD/build/fastdeploy_ops_native.so
cmake_minimum_required(VERSION 3.18)
project(fastdeploy_ops LANGUAGES NONE)

option(FD_FORCE_CUDA "Compile the CUDA code even against CPU-only Paddle, as a check" OFF)
set(FD_BUILDING_ARCS "$ENV{FD_BUILDING_ARCS}" CACHE STRING "GPU architectures, such as [80, 90]")

set(Python_FIND_UNVERSIONED_NAMES FIRST)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

set(recipe_options --cmake-recipe "${PROJECT_BINARY_DIR}/units")
if(FD_FORCE_CUDA)
  list(APPEND recipe_options --cuda)
endif()
execute_process(
  COMMAND "${CMAKE_COMMAND}" -E env "FD_BUILDING_ARCS=${FD_BUILDING_ARCS}"
          "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/setup_ops.py" ${recipe_options}
  RESULT_VARIABLE status
  ERROR_VARIABLE messages)
if(NOT status EQUAL 0)
  message(FATAL_ERROR "setup_ops.py failed under ${Python_EXECUTABLE}:\n${messages}")
endif()
include("${PROJECT_BINARY_DIR}/units/recipe.cmake")

# The library's stamp covers every source, so a changed or new one runs the recipe again.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${FD_STAMPED_FILES})
file(GLOB_RECURSE watched CONFIGURE_DEPENDS custom_ops/*)

if(NOT CMAKE_CXX_COMPILER)
  set(CMAKE_CXX_COMPILER "${FD_CXX}")
endif()
enable_language(CXX)
if(FD_NVCC)
  set(CMAKE_CUDA_COMPILER "${FD_NVCC}")
  set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
  enable_language(CUDA)
endif()

add_library(${FD_NAME} MODULE ${FD_SOURCES})
set_target_properties(${FD_NAME} PROPERTIES PREFIX "")
target_include_directories(${FD_NAME} PRIVATE "${PROJECT_SOURCE_DIR}/custom_ops")
list(REMOVE_ITEM FD_INCLUDE_DIRS "${PROJECT_SOURCE_DIR}/custom_ops")
target_include_directories(${FD_NAME} SYSTEM PRIVATE ${FD_INCLUDE_DIRS})
target_compile_definitions(${FD_NAME} PRIVATE PADDLE_WITH_CUSTOM_KERNEL _GLIBCXX_USE_CXX11_ABI=1
                                              $<$<BOOL:${FD_NVCC}>:PADDLE_WITH_CUDA>)
target_compile_options(${FD_NAME} PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:${FD_CXX_FLAGS};-Wall>"
  "$<$<COMPILE_LANGUAGE:CUDA>:${FD_NVCC_FLAGS};--expt-relaxed-constexpr>")
target_link_directories(${FD_NAME} PRIVATE ${FD_LIBRARY_DIRS})
target_link_libraries(${FD_NAME} PRIVATE ${FD_LINK_FLAGS})
